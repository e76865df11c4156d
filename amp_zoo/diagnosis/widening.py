"""Run chosen ops of a half pass as if half had fp32's range and precision.

Every tensor keeps its dtype, so the model takes the same branches, autocast makes the same casts,
and autograd builds the same graph. But a widened op also computes in fp32, and keeps that result
in a hidden twin of its output's memory, which later ops read instead.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.diagnosis.trace import Runner, with_fp32_attention
from amp_zoo.precision.random_state import generators_restored
from amp_zoo.precision.tensors import map_tensors
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe import ops
from amp_zoo.probe.calls import Call
from amp_zoo.probe.ops import involves_half, is_half, op_tensors, written_arguments
from amp_zoo.probe.twins import Twins


@dataclasses.dataclass
class Widening:
    """A handler that widens the ops for which `is_wide` is true, and gives all ops to `run`.

    `watch(call, inputs, result)` sees each widened half result in fp32, and may replace it.
    """

    run: Runner
    is_wide: Callable[[Call], bool]
    watch: Callable[[Call, list[Tensor], Tensor], Tensor] = lambda call, inputs, wide: wide

    def __post_init__(self) -> None:
        self._twins, self.run = Twins(), with_fp32_attention(self.run)

    def __call__(self, call: Call, op: Any, args: Any, kwargs: Any) -> Any:
        if call.op.endswith("grid_sampler_2d_backward") and args[2].isnan().any():
            # NaN coordinates crash this kernel on a CPU. They still reach the gradient.
            args = (args[0] * float("nan"), args[1], args[2].nan_to_num(), *args[3:])
        is_wide = self.is_wide(call)
        if facts_of(op).is_view or not (is_wide or self._twins):
            return self.run(op, args, kwargs)
        if is_wide:
            needs_fp32 = involves_half(args, kwargs)
        else:
            needs_fp32 = any(map(self._has_twin, op_tensors([*args, *kwargs.values()])))
        if not needs_fp32:
            return self.run(op, args, kwargs)

        wide_args, wide_kwargs = self.widened_arguments(op, args, kwargs)
        real = _run_without_effects(op, args, kwargs)
        try:
            wide = self.run(op, wide_args, wide_kwargs)
        except RuntimeError as error:
            if "not implemented for" not in str(error) and "Half" not in str(error):
                raise
            return op(*args, **kwargs)  # a kernel that exists in half alone
        written = written_arguments(op, args, kwargs)
        wide_written = written_arguments(op, wide_args, wide_kwargs)
        returned = iter(op_tensors([wide]))
        in_place = {id(x): own for x, own in zip(wide_written, written, strict=True)}

        def store(target: Tensor, value: Tensor) -> Tensor:
            if not is_half(target):
                return value
            if is_wide and not value.is_complex():
                value = self.watch(call, op_tensors(wide_args), value)
            if is_wide or self._has_twin(target):
                self._twins.start(target).copy_(value if is_wide else value.to(target.dtype))
            return target.copy_(value)

        def fill(result: Tensor) -> Tensor:
            value = next(returned, result)  # attention in fp32 has no more than two
            if value is result:
                return result
            if id(value) in in_place:
                return in_place[id(value)]
            return store(result, value) if result.shape == value.shape else result

        for target, value in zip(written, wide_written, strict=True):
            store(target, value)
        return map_tensors(fill, real) if op_tensors([real]) else wide

    def exact(self, tensor: Tensor) -> Tensor:
        """Return the values that later ops read: the tensor's twin if it has one."""
        return self._twins.exact(tensor) if self._has_twin(tensor) else tensor

    def widened_arguments(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return an op's arguments with fp32 in place of each half tensor and dtype."""
        return ops.widened_arguments(op, args, kwargs, self._twins.exact)

    def _has_twin(self, tensor: Tensor) -> bool:
        return is_half(tensor) and tensor in self._twins


def _run_without_effects(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the op in half, to learn its results' dtypes and strides, or to raise as it would."""
    if written := set(map(id, written_arguments(op, args, kwargs))):
        args, kwargs = map_tensors(lambda x: x.clone() if id(x) in written else x, (args, kwargs))
    device = next((x.device for x in op_tensors(args)), torch.device("cpu"))
    with generators_restored(device) if ops.is_random(op) else contextlib.nullcontext():
        return ops.run_op(op, args, kwargs)
