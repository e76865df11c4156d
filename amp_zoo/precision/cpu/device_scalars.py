"""Round a 0-dim factor or divisor to fp16 where CUDA would.

In `half_tensor / count`, CUDA rounds a 0-dim `count` that is on the device, so 90,000 becomes inf.
One that is on the host keeps fp32, as every one does on a CPU. Emulated tensors do not say where
they would be, and to round a host scalar, such as `torch.tensor(1e5)`, would raise a false alarm.
So a 0-dim tensor counts as on the device only if it is a reduction made under fp16 autocast, such
as `mask.sum()`, or was computed from one.

Only large reductions are followed. That spares most steps a detour in every multiplication, and
what it leaves out is nearly always ordinary rounding. So it is in bf16, which has fp32's range.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from amp_zoo.precision import torch_private

_LARGE = 2048  # fp16 holds every whole number up to this
# Of the ops that round a 0-dim operand on CUDA, these do not on a CPU.
_ROUNDING = ("mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor")
# What is done to a count before it is used. Ops with an autocast rule pass it on already.
_PASSING_ON = ("add.Tensor", "sub.Tensor", "clamp", "clamp_min", "maximum", "sqrt", "_to_copy")

_on_device = WeakIdKeyDictionary()


def note_reduction(result: Tensor) -> bool:
    """Follow a reduction's result if it is one large number, and return whether it is."""
    if result.dim() or torch.get_autocast_dtype("cpu") != torch.float16 or not _has_value(result):
        return False
    if abs(result.tolist()) <= _LARGE:  # type: ignore[arg-type]  # `item` would count as a host wait
        return False
    _on_device[result] = True
    return True


def pass_on(arguments: Sequence[Any], result: Any) -> None:
    """Follow an op's result if it is 0-dim, and one of the arguments is being followed."""
    if isinstance(result, Tensor) and not result.dim() and any(map(_is_on_device, arguments)):
        _on_device[result] = True


def autocast_kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the name and autocast kernel of each op that is needed once a tensor is followed."""
    for name in (*_ROUNDING, *_PASSING_ON):
        yield f"aten::{name}", _kernel(f"aten::{name}", rounds=name in _ROUNDING)


def _kernel(name: str, rounds: bool) -> Callable[..., Any]:
    op = torch_private.find_op(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch_private.below_cpu_autocast():
            # The CPU rounds the first operand itself. Backward gets the rounded one, as on CUDA.
            if rounds and _is_on_device(args[1]) and torch.result_type(*args) == torch.float16:
                return op(args[0], args[1].half())
            result = op(*args, **kwargs)
        if kwargs.get("device") is None:  # or it may be a move to the host
            pass_on(args, result)
        return result

    return kernel


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim() and value in _on_device


def _has_value(tensor: Tensor) -> bool:
    """Return whether a tensor can be read, which it cannot while it is traced or under `vmap`."""
    is_traced = type(tensor) is not Tensor or torch.jit.is_tracing()
    return not is_traced and not torch_private.is_transformed(tensor)
