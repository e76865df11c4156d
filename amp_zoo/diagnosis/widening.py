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

from amp_zoo.diagnosis.trace import Call
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors, tensors_in

Runner = Callable[[Any, Any, Any], Any]


@dataclasses.dataclass
class Widening:
    """A trace's handler. `watch` sees each widened half result in fp32, and may replace it."""

    run: Runner
    is_wide: Callable[[Call], bool]
    watch: Callable[[Call, list[Tensor], Tensor], Tensor] = lambda call, inputs, wide: wide

    def __post_init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __call__(self, call: Call, op: Any, args: Any, kwargs: Any) -> Any:
        if call.op.endswith("grid_sampler_2d_backward") and args[2].isnan().any():
            # NaN coordinates crash this kernel on a CPU. They still reach the gradient.
            args = (args[0] * float("nan"), args[1], args[2].nan_to_num(), *args[3:])
        halves = [x for x in tensors_in((args, kwargs)) if _is_half(x)]
        names_half = any(x in HALF_DTYPES for x in (*args, *kwargs.values()) if _is_dtype(x))
        is_wide = self.is_wide(call)
        needs_fp32 = (halves or names_half) if is_wide else any(map(self._has_twin, halves))
        if not needs_fp32 or torch_private.only_views(op):
            return self.run(op, args, kwargs)

        wide_args = [self._widened(x) for x in args]
        wide_kwargs = {key: self._widened(x) for key, x in kwargs.items()}
        if call.op in ("_softmax", "_log_softmax"):
            wide_args[2] = False  # half_to_float
        real = _run_for_its_form(op, args, kwargs)
        try:
            wide = self.run(op, wide_args, wide_kwargs)
        except (RuntimeError, NotImplementedError):  # a kernel that exists in half alone
            return op(*args, **kwargs)
        written = torch_private.written_arguments(op, args, kwargs)
        wide_written = torch_private.written_arguments(op, wide_args, wide_kwargs)
        returned = iter(tensors_in(wide))
        results = {id(x): own for x, own in zip(wide_written, written, strict=True)}

        def store(target: Tensor, value: Tensor) -> Tensor:
            if not _is_half(target):
                return value
            if is_wide:
                value = self.watch(call, tensors_in(wide_args), value)
            if is_wide or self._has_twin(target):
                self._twin(target).copy_(value if is_wide else value.to(target.dtype))
            return target.copy_(value)

        def settle(form: Tensor) -> Tensor:
            value = next(returned)
            if id(value) in results:
                return results[id(value)]
            return store(form, value) if form.shape == value.shape else form

        for target, value in zip(written, wide_written, strict=True):
            store(target, value)
        return map_tensors(settle, real) if tensors_in(real) else wide

    def _has_twin(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._twins

    def _twin(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = tensor.as_strided([storage.nbytes() // 2], [1], 0).float()
        return self._twins[storage].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def _widened(self, value: Any) -> Any:
        if _is_dtype(value):
            return torch.float32 if value in HALF_DTYPES else value

        def widen(x: Tensor) -> Tensor:
            if not _is_half(x):
                return x
            return self._twin(x) if self._has_twin(x) else x.float()

        return map_tensors(widen, value)


def _run_for_its_form(op: Any, args: Any, kwargs: Any) -> Any:
    """The op's own results say which dtypes and strides are expected, or it raises as it would."""
    written = set(map(id, torch_private.written_arguments(op, args, kwargs)))
    args, kwargs = map_tensors(lambda x: x.clone() if id(x) in written else x, (args, kwargs))
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng([x.device for x in tensors_in(args)[:1] if x.is_cuda]):
        return op(*args, **kwargs)


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in HALF_DTYPES and tensor.layout == torch.strided


def _is_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype)
