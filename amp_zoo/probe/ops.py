"""Look at one call of an op, below autograd, and turn it into the same call in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, is_dense
from amp_zoo.precision.torch_private.ops import OpFacts, facts_of
from amp_zoo.probe import attention

# Each dtype that counts as half, and the one that takes its place in fp32.
WIDE = dict.fromkeys(HALF_DTYPES, torch.float32) | {torch.complex32: torch.complex64}
_LISTS = (list, tuple)
_STATISTICS = ("running_mean", "running_var")


def op_tensors(values: Any) -> list[Tensor]:
    """Return the tensors among an op's arguments or results. It is `tensors_in`, but quicker."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _LISTS):
            found += op_tensors(value)
    return found


def map_arguments(convert: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return an op's arguments with each one converted, or for a list each of its items."""

    converted = [
        [convert(item) for item in x] if isinstance(x, _LISTS) else convert(x)
        for x in ((*args, *kwargs.values()) if kwargs else args)
    ]
    if not kwargs:
        return converted, kwargs
    return converted[: len(args)], dict(zip(kwargs, converted[len(args) :], strict=True))


def named_arguments(facts: OpFacts, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(facts.arguments, args, strict=False)) | kwargs


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors that a call writes into."""
    facts = facts_of(op)
    if not (facts.written or facts.has_statistics):
        return []
    given, names = named_arguments(facts, args, kwargs), facts.written
    if facts.has_statistics and given.get("training", "no_" not in facts.name):
        names = tuple(dict.fromkeys([*names, *_STATISTICS]))  # BatchNorm does not declare these
    return op_tensors([given.get(name) for name in names])


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in WIDE and is_dense(value)


def is_float8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def involves_half(args: Any, kwargs: Any) -> bool:
    """Return whether an op takes a half tensor, or is asked for a half result."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            if is_half(value):
                return True
        elif isinstance(value, torch.dtype):
            if value in WIDE:
                return True
        elif isinstance(value, _LISTS) and any(map(is_half, value)):
            return True
    return False


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(WIDE[tensor.dtype]) if tensor.dtype in WIDE else tensor


def widened_arguments(
    op: Any, args: Any, kwargs: Any, widen: Callable[[Tensor], Tensor] = widened
) -> tuple[Any, Any]:
    """Apply `widen` to an op's tensors, and replace each half dtype among its arguments."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return widen(value)
        return WIDE.get(value, value) if isinstance(value, torch.dtype) else value

    args, kwargs = map_arguments(convert, args, kwargs)
    if facts_of(op).name in ("_softmax", "_log_softmax"):
        args[2] = False  # half_to_float
    return args, kwargs


def run_op(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an op. For the attention kernels that exist in half alone, fp32 is written out."""
    facts = facts_of(op)
    if facts.name in attention.HALF_ONLY and args[0].dtype not in WIDE:
        return attention.in_fp32(facts.name, named_arguments(facts, args, kwargs))
    return op(*args, **kwargs)


def inner_dropout(op: Any, args: Any, kwargs: Any) -> str | None:
    """Return the name of the argument by which a fused op drops values out, if it does."""
    facts = facts_of(op)
    return (
        facts.dropout
        if facts.dropout and named_arguments(facts, args, kwargs).get(facts.dropout)
        else None
    )


def without_inner_dropout(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Switch a fused op's dropout off. Its mask cannot be read, so no two passes would share it."""
    if (name := inner_dropout(op, args, kwargs)) is None:
        return args, kwargs
    if name in kwargs:
        return args, kwargs | {name: 0.0}
    position = facts_of(op).arguments.index(name)
    return (*args[:position], 0.0, *args[position + 1 :]), kwargs


def is_random(op: Any) -> bool:
    """Return whether an op draws random numbers, other than for its inner dropout."""
    facts = facts_of(op)
    return facts.is_seeded and facts.dropout is None


def count_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Return the FLOPs of a convolution, matmul or attention. Other ops count as 0."""
    facts = facts_of(op)
    # For the common ops, torch's own formulas take longer than small ones do.
    if facts.name in ("mm", "addmm", "bmm"):
        return 2 * result.numel() * op_tensors(args)[-1].shape[-2]
    if facts.name == "convolution" and not args[6]:  # it is not transposed
        return 2 * result.numel() * args[1].shape[1:].numel()
    if facts.name == "convolution_backward" and not args[7]:
        return 2 * args[0].numel() * args[2].shape[1:].numel() * sum(args[10][:2])
    return torch_private.count_flops(op, args, kwargs, result) if facts.has_flops else 0


def items_of(args: Any, indices: list[int]) -> list[Any]:
    """Return the arguments of a foreach or fused op for some of its tensors."""
    return [[x[i] for i in indices] if isinstance(x, list | tuple) and x else x for x in args]
