"""Run chosen ops of a half pass as if half had fp32's range and precision.

Every tensor keeps its dtype, so the model takes the same branches, autocast makes the same casts,
and autograd builds the same graph. But a widened op also computes in fp32, and keeps that result
in a hidden twin of its output's memory, which later ops read instead.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.diagnosis.trace import HALF_OR_COMPLEX_HALF, Call, Runner, is_view, op_tensors
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import map_tensors

_WIDE = dict.fromkeys(HALF_OR_COMPLEX_HALF, torch.float32) | {torch.complex32: torch.complex64}


@dataclasses.dataclass
class Widening:
    """A handler that widens the ops for which `is_wide` is true, and gives all ops to `run`.

    `watch(call, inputs, result)` sees each widened half result in fp32, and may replace it.
    """

    run: Runner
    is_wide: Callable[[Call], bool]
    watch: Callable[[Call, list[Tensor], Tensor], Tensor] = lambda call, inputs, wide: wide

    def __post_init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __call__(self, call: Call, op: Any, args: Any, kwargs: Any) -> Any:
        if call.op.endswith("grid_sampler_2d_backward") and args[2].isnan().any():
            # NaN coordinates crash this kernel on a CPU. They still reach the gradient.
            args = (args[0] * float("nan"), args[1], args[2].nan_to_num(), *args[3:])
        is_wide = self.is_wide(call)
        if is_view(op) or not (is_wide or self._twins):
            return self.run(op, args, kwargs)
        if is_wide:
            needs_fp32 = involves_half(args, kwargs)
        else:
            needs_fp32 = any(map(self._has_twin, op_tensors([*args, *kwargs.values()])))
        if not needs_fp32:
            return self.run(op, args, kwargs)

        wide_args, wide_kwargs = self.widened_arguments(call, args, kwargs)
        real = _run_without_effects(op, args, kwargs)
        try:
            wide = self.run(op, wide_args, wide_kwargs)
        except RuntimeError as error:
            if "not implemented for" not in str(error) and "Half" not in str(error):
                raise
            return op(*args, **kwargs)  # a kernel that exists in half alone
        written = torch_private.written_arguments(op, args, kwargs)
        wide_written = torch_private.written_arguments(op, wide_args, wide_kwargs)
        returned = iter(op_tensors([wide]))
        in_place = {id(x): own for x, own in zip(wide_written, written, strict=True)}

        def store(target: Tensor, value: Tensor) -> Tensor:
            if not _is_half(target):
                return value
            if is_wide and not value.is_complex():
                value = self.watch(call, op_tensors(wide_args), value)
            if is_wide or self._has_twin(target):
                self._twin(target).copy_(value if is_wide else value.to(target.dtype))
            return target.copy_(value)

        def fill(result: Tensor) -> Tensor:
            value = next(returned)
            if id(value) in in_place:
                return in_place[id(value)]
            return store(result, value) if result.shape == value.shape else result

        for target, value in zip(written, wide_written, strict=True):
            store(target, value)
        return map_tensors(fill, real) if op_tensors([real]) else wide

    def exact(self, tensor: Tensor) -> Tensor:
        """Return the values that later ops read: the tensor's twin if it has one."""
        return self._twin(tensor) if self._has_twin(tensor) else tensor

    def widened_arguments(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return an op's arguments with fp32 in place of each half tensor and dtype."""
        return widened_arguments(call.op, args, kwargs, lambda x: upcast(self.exact(x)))

    def _has_twin(self, tensor: Tensor) -> bool:
        return _is_half(tensor) and tensor.untyped_storage() in self._twins

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            real = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
            twin = torch.view_as_complex(self._twin(real))
            return twin.conj() if tensor.is_conj() else twin
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = tensor.as_strided([storage.nbytes() // 2], [1], 0).float()
        twin = self._twins[storage]
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def involves_half(args: Any, kwargs: Any) -> bool:
    """Return whether an op takes a half tensor, or is asked for a half result."""
    values = [*args, *kwargs.values()]
    names_half = any(isinstance(x, torch.dtype) and x in _WIDE for x in values)
    return names_half or any(map(_is_half, op_tensors(values)))


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDE[tensor.dtype]) if _is_half(tensor) else tensor


def widened_arguments(
    name: str, args: Any, kwargs: Any, widen: Callable[[Tensor], Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Apply `widen` to an op's tensors, and replace each half dtype among its arguments."""

    def widened(value: Any) -> Any:
        is_dtype = isinstance(value, torch.dtype)
        return _WIDE.get(value, value) if is_dtype else map_tensors(widen, value)

    wide_args = [widened(x) for x in args]
    if name in ("_softmax", "_log_softmax"):
        wide_args[2] = False  # half_to_float
    return wide_args, {key: widened(x) for key, x in kwargs.items()}


def _run_without_effects(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the op in half, to learn its results' dtypes and strides, or to raise as it would."""
    if written := set(map(id, torch_private.written_arguments(op, args, kwargs))):
        args, kwargs = map_tensors(lambda x: x.clone() if id(x) in written else x, (args, kwargs))
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng([x.device for x in op_tensors(args)[:1] if x.is_cuda]):
        return op(*args, **kwargs)


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _WIDE and tensor.layout == torch.strided
