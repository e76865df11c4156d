"""Keep an fp32 twin beside a tensor: the values that it would hold if nothing were rounded to half.

A twin belongs to a whole storage, so views and in-place ops need no bookkeeping. Integers have no
twin, so the fp32 side takes the script's own choices, and the two never drift apart. NSan and
Herbgrind work this way, under the name shadow execution.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.tensors import is_dense
from amp_zoo.precision.tf32 import tf32_allowed
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe import ops
from amp_zoo.probe.ops import WIDE

# The backward ops of ReLU and its like. Their second argument decides which slope applies.
SLOPES = {
    f"{name}_backward"
    for name in ("threshold", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "_prelu_kernel")
}
_REAL = {torch.complex32: torch.float16, torch.complex64: torch.float32}


def memory_of(tensor: Tensor) -> Tensor:
    """Return all of a tensor's storage, as a vector of its dtype."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return (tensor.conj() if tensor.is_conj() else tensor).as_strided([count], [1], 0)


def can_have_twin(tensor: Tensor) -> bool:
    return is_dense(tensor) and (tensor.dtype in WIDE or tensor.dtype in WIDE.values())


class Twins:
    """The twins of some tensors. A twin lives as long as its tensor's storage."""

    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, tuple[Tensor, torch.dtype, int]]
        self._twins = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._twins)

    def __contains__(self, tensor: Tensor) -> bool:
        return self._memory(tensor) is not None

    def get(self, tensor: Tensor) -> Tensor | None:
        """Return a tensor's twin, in its shape, or None if it has none."""
        if (memory := self._memory(tensor)) is None:
            return None
        if memory.is_complex() != tensor.is_complex():
            memory = memory_of(memory).view(WIDE.get(tensor.dtype, tensor.dtype))
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        is_same = layout == (memory.shape, memory.stride(), memory.storage_offset())
        twin = memory if is_same else memory.as_strided(*layout)
        return twin.conj() if tensor.is_conj() else twin

    def exact(self, tensor: Tensor) -> Tensor:
        """Return a tensor's twin, or else its own values in fp32."""
        twin = self.get(tensor)
        return ops.widened(tensor) if twin is None else twin

    def start(self, tensor: Tensor) -> Tensor:
        """Return a tensor's twin. If it has none, it gets one that begins with its own values."""
        if tensor not in self:
            wide = WIDE.get(tensor.dtype, tensor.dtype)
            self._set(tensor, memory_of(tensor).to(wide, copy=True))
        twin = self.get(tensor)
        assert twin is not None
        return twin

    def forget(self, tensor: Tensor) -> None:
        if is_dense(tensor):
            self._twins.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._twins.clear()

    def compute(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op on the twins of its arguments. Call it before the real op can change those."""
        written = set(map(id, ops.written_arguments(op, args, kwargs)))

        def twin(tensor: Tensor) -> Tensor:
            if id(tensor) not in written:
                return self.exact(tensor)
            return self.start(tensor) if can_have_twin(tensor) else tensor.clone()

        wide_args, wide_kwargs = ops.widened_arguments(op, args, kwargs, twin)
        facts = facts_of(op)
        if facts.name in SLOPES:  # a ReLU near 0 takes the script's side
            wide_args[1] = ops.widened(args[1])
        # TF32 has no more digits than fp16.
        may_use_tf32 = facts.has_flops and args[0].is_cuda
        with tf32_allowed(False) if may_use_tf32 else contextlib.nullcontext():
            return ops.run_op(op, wide_args, wide_kwargs)

    def follow(self, op: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Compute an op if a tensor with a twin goes into it. Return what to call with its result.

        Of an op on lists, such as an optimiser's, only the items that have a twin are computed.
        """
        facts, indices = facts_of(op), None
        if facts.name.startswith(("_foreach", "_fused")) and isinstance(args[0], list):
            rows = range(len(args[0]))
            indices = [
                i for i in rows if any(x in self for x in ops.op_tensors(ops.items_of(args, [i])))
            ]
            args = ops.items_of(args, indices)
        if not any(x in self for x in ops.op_tensors(args)):
            return None
        if facts.is_seeded or facts.namespace != "aten":
            for tensor in ops.written_arguments(op, args, kwargs):
                self.forget(tensor)
            return None
        exact = ops.op_tensors([self.compute(op, args, kwargs)])

        def keep_results(result: Any) -> None:
            results = ops.op_tensors([result])
            results = results if indices is None else [results[i] for i in indices]
            for tensor, twin in zip(results, exact, strict=True):
                self.keep(tensor, twin)

        return None if facts.written else keep_results

    def keep(self, tensor: Tensor, exact: Tensor) -> None:
        """Make `exact` the twin of an op's new result."""
        if not can_have_twin(tensor) or exact.shape != tensor.shape or not is_dense(exact):
            return
        has_same_layout = (
            exact.stride() == tensor.stride()
            and not exact.is_conj()
            and (
                exact.untyped_storage().nbytes() * tensor.element_size()
                == tensor.untyped_storage().nbytes() * exact.element_size()
            )
        )
        if has_same_layout and exact.dtype == WIDE.get(tensor.dtype, tensor.dtype):
            self._set(tensor, exact)
        else:
            self.start(tensor).copy_(exact)

    def _set(self, tensor: Tensor, memory: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._twins[storage] = memory, _REAL.get(tensor.dtype, tensor.dtype), storage.nbytes()

    def _memory(self, tensor: Tensor) -> Tensor | None:
        if (
            not is_dense(tensor)
            or (known := self._twins.get(storage := tensor.untyped_storage())) is None
        ):
            return None
        memory, dtype, size = known
        # Code that reads a float's bits as integers, or resizes its storage, ends the twin.
        fits = dtype == _REAL.get(tensor.dtype, tensor.dtype) and size == storage.nbytes()
        return memory if fits else None
