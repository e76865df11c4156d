"""Write each op onto the tape, and compute its fp32 twin."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import is_dense, spaced_sample, stored_values
from amp_zoo.precision.torch_private import watching
from amp_zoo.precision.torch_private.ops import OpFacts, without_modes
from amp_zoo.probe import ops
from amp_zoo.probe.calls import Call, CallSites
from amp_zoo.probe.frames import Line, users_line
from amp_zoo.probe.tape import Block, Entry, Mark, OuterCall, Tape, View
from amp_zoo.probe.twins import Twins

After = Callable[[Any], None]  # takes an op's result

OUTPUT_SAMPLE = 65536  # values of an output that are compared
_REPEATABLE = ("aten", "torchvision", "prims", "fsdp")  # other ops may run Python, or talk to ranks
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_NOT_COMPUTING = ("_local_scalar_dense", "record_stream", "_assert_async", "_linalg_check_errors")
_OVER_CHANNELS = ("addmm", "convolution")
_SUMS = ("sum", "cumsum", "index_add", "index_add_", "scatter_add", "scatter_add_")


class Writer:
    """Fills the tape.

    Attributes:
        keeps_twins: Whether each op that half has touched is computed in fp32 too.
        keeps_frozen_calls: Whether a module's ops are recorded even in fp32 with no graph.
        outer: The call of an outermost module that is running.
        in_autocast: Whether autocast is on for the model's device.
        scale: While `GradScaler.scale` runs, the loss scale.
        newest: The entry of the op that is running, if it has one.
    """

    def __init__(self, sites: CallSites) -> None:
        self.tape, self.twins, self.sites = Tape(), Twins(), sites
        self.keeps_twins = self.keeps_frozen_calls = False
        self.outer: OuterCall | None = None
        self.in_autocast = False
        self.scale: float | None = None
        self.newest: Entry | None = None
        self._buffers: weakref.WeakKeyDictionary[Any, tuple[Tensor, Line]]
        self._buffers = weakref.WeakKeyDictionary()

    def see_view(self, facts: OpFacts, tensor: Any) -> None:
        """Note an op that only makes a view. Its backward may compute, and needs its line."""
        if not isinstance(tensor, Tensor) or facts.name == "detach":
            return
        if tensor.requires_grad and torch.is_grad_enabled():
            self.sites.describe(facts.name)
        if type(tensor) is nn.Parameter and not tensor.is_meta:
            self._view(tensor)

    def before(self, op: Any, facts: OpFacts, args: Any, kwargs: Any) -> After | None:
        """Take an op that is about to run. Return what to call with its result, if anything."""
        self.newest = None
        if facts.name in _NOT_COMPUTING:
            return None
        inputs = ops.op_tensors([*args, *kwargs.values()] if kwargs else args)
        has_graph = is_computed = False
        for tensor in inputs:
            if tensor.is_meta or tensor.is_nested:
                return None
            has_graph = has_graph or tensor.requires_grad
            is_computed = is_computed or getattr(self.tape.block_of(tensor), "is_computed", False)
        written = ops.written_arguments(op, args, kwargs)
        can_undo = all([self.tape.before_write(x) for x in written])  # noqa: C419 (each must run)
        if "empty" in facts.name:
            return self._add_blank
        has_graph = has_graph and torch.is_grad_enabled()
        is_needed = has_graph or is_computed or ops.involves_half(args, kwargs)
        is_needed |= self.keeps_frozen_calls and self.outer is not None
        if not (is_needed and can_undo) or watching.is_running_leaf_node():
            if facts.namespace in _COLLECTIVES:  # some write into arguments without saying so
                written = inputs
            return self._as_given(written) if written else None
        call = self.sites.describe(facts.name)
        if call.is_cast and ops.is_float8(kwargs.get("dtype")) and not call.in_backward:
            self.mark("output", f"what becomes float8 at {call.line}", args[0], True)  # twins end
        if facts.name == "native_dropout":
            return lambda result: self._add_dropout(call, args, result, has_graph)
        if ops.is_random(op) or facts.namespace not in _REPEATABLE or "unique" in facts.name:
            return self._leave_out(call, facts, inputs, written)
        entry = self._add(call, op, args, kwargs, written, has_graph)
        if entry is None:
            return self._as_given(written)
        exact = self._twin_result(entry, op, args, kwargs, inputs)
        return lambda result: self._add_results(entry, args, kwargs, inputs, written, result, exact)

    def mark(self, kind: Any, name: str, tensor: Tensor, is_handed_on: bool = False) -> Mark:
        """Mark a tensor as an output, a loss or a gradient, and compare it with its twin."""
        mark = Mark(kind, name, [self._view(tensor)], self.outer, is_handed_on=is_handed_on)
        self.tape.items.append(mark)
        if self.keeps_twins and (is_dense(tensor) or kind == "gradient"):
            try:
                with without_modes():
                    self._measure(mark, tensor.detach())
            except (torch.OutOfMemoryError, MemoryError):
                self.drop_twins()
        return mark

    def see_buffer_cast(self, before: Tensor | None, after: Tensor) -> None:
        """Keep the digits that a module's cast takes from a small buffer, as of rotary rates."""
        if before is None or not (watching.is_plain(before) and watching.is_plain(after)):
            return
        earlier = self._buffers.get(before.untyped_storage())
        if before.dtype == torch.float32 and before.numel() <= OUTPUT_SAMPLE:
            earlier = before.detach().clone(), users_line()
        if earlier and ops.is_half(after) and after.nbytes == after.untyped_storage().nbytes():
            self._buffers[after.untyped_storage()] = earlier[0].to(after.device), earlier[1]

    def drop_twins(self) -> None:
        self.keeps_twins = False
        self.twins.clear()

    def _measure(self, mark: Mark, tensor: Tensor) -> None:
        exact = self.twins.exact(tensor)
        if mark.kind != "gradient":
            mark.measured = tuple(spaced_sample(x, OUTPUT_SAMPLE) for x in (tensor, exact))
        else:
            exact, tensor = stored_values(exact), ops.widened(stored_values(tensor))
            norms = (torch.linalg.vector_norm(x) for x in (exact - tensor, exact, tensor))
            mark.measured = tuple(norms)

    def _view(self, tensor: Tensor) -> View:
        block = self.tape.block_of(tensor)
        if block is None and self._buffers and is_dense(tensor):
            block = self._add_buffer_cast(tensor)
        if block is None or block.is_blank:
            was_blank, block = block is not None, self.tape.add_input(tensor)
            if was_blank and tensor.numel() and tensor.is_floating_point():
                block.unseen = "a kernel that is no op of torch computes a part of it"
            elif tensor.grad_fn is not None and not _is_view_of_a_leaf(tensor):
                block.unseen = "a part of it ran where its ops could not be seen"
        if type(tensor) is nn.Parameter:
            block.is_weight = True
            if tensor.dim() > 1:
                block.layer = self.sites.module or block.layer or ""
        return View.of(tensor, block)

    def _add_buffer_cast(self, tensor: Tensor) -> Block | None:
        """If a cast has rounded this buffer, put that cast on the tape, as if it ran now."""
        if (cast := self._buffers.get(tensor.untyped_storage())) is None:
            return None
        exact, line = cast
        with without_modes():
            buffer = tensor.as_strided(exact.shape, exact.stride(), 0)
            if not torch.equal(exact.to(tensor.dtype), buffer):  # it has been written since
                del self._buffers[tensor.untyped_storage()]
                return None
            op, args, kwargs = torch.ops.aten._to_copy.default, (exact,), {"dtype": tensor.dtype}
            if entry := self._add(Call("_to_copy", None, line), op, args, kwargs, [], False):
                entry.reads[0].is_weight = True
                twin = self._twin_result(entry, op, args, kwargs, [exact])
                self._add_results(entry, args, kwargs, [exact], [], buffer, twin)
        return self.tape.block_of(tensor)

    def _add(
        self, call: Call, op: Any, args: Any, kwargs: Any, written: list[Tensor], has_graph: bool
    ) -> Entry | None:
        """Put an op's arguments on the tape. None if what it overwrites is too large to keep."""
        reads: list[Block] = []
        takes_only_shapes = call.op.endswith("_like") or call.op.startswith("new_")
        for tensor in written:
            block = self.tape.block_of(tensor) or self.tape.add_input(tensor)
            if not self.tape.before_write(tensor):
                return None
            block.is_blank = False

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if takes_only_shapes and is_dense(value):
                return View.of(value, Block.like(value))
            reads.append((view := self._view(value)).block)
            return view

        views = ops.map_arguments(convert, *ops.without_inner_dropout(op, args, kwargs))
        writes = list(filter(None, map(self.tape.block_of, written)))
        modes = torch.is_grad_enabled(), has_graph, self.in_autocast
        entry = Entry(call, op, *views, reads, writes, self.outer, *modes)
        call.scale, entry.has_lost_dropout = self.scale, bool(ops.inner_dropout(op, args, kwargs))
        if call.is_cast and not (entry.grad_enabled or call.in_backward):
            call.detaches = args[0].requires_grad
        self.tape.items.append(entry)
        self.newest = entry
        return entry

    def _twin_result(
        self, entry: Entry, op: Any, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> Any:
        """Compute an op in fp32. None if that would give the same, or cannot be done."""
        entry.has_twins = self.keeps_twins
        if not (self.keeps_twins or self.twins):
            return None
        if not (any(x.is_half for x in entry.reads) or ops.involves_half(args, kwargs)):
            return None
        has_hidden_state = entry.has_lost_dropout or "cudnn_rnn" in entry.call.op
        if self.keeps_twins and not has_hidden_state and all(map(is_dense, inputs)):
            try:
                return self.twins.compute(op, args, kwargs)
            except (torch.OutOfMemoryError, MemoryError):
                self.drop_twins()
            except RuntimeError:  # the tape will tell whether that matters
                pass
        entry.has_twins = False
        for tensor in ops.written_arguments(op, args, kwargs):
            self.twins.forget(tensor)
        return None

    def _add_results(
        self,
        entry: Entry,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        written: list[Tensor],
        result: Any,
        exact: Any,
    ) -> None:
        call, results, twins = entry.call, ops.op_tensors([result]), ops.op_tensors([exact])
        if any(self.tape.block_of(x) is None for x in written):  # `out=` has been resized
            self.tape.items.remove(entry)
            return self._as_given(written)(result)
        takes_floats = any(x.is_floating_point() for x in inputs) and "pool" not in call.op
        for index, tensor in enumerate(results):
            if self.tape.block_of(tensor) is not None or tensor.is_meta:
                entry.results.append(None)
                continue
            entry.writes.append(block := self.tape.add_block(tensor))
            entry.results.append(View.of(tensor, block))
            twin = twins[index] if index < len(twins) else None
            if tensor.is_floating_point() or tensor.is_complex():
                if twin is not None:
                    self._keep_twin(entry, tensor, twin)
            elif takes_floats and entry.reads and is_dense(tensor):
                self.tape.hold_values(block, tensor)
                entry.is_choice = True
                if twin is not None and not call.in_backward and tensor.dtype != torch.uint8:
                    is_same = twin.shape == tensor.shape and tensor.numel()
                    entry.flips = (twin != tensor).float().mean() if is_same else twin.numel()
        if call.op in ("sin", "cos") and twins and twins[0].numel() and not call.in_backward:
            entry.gap = (twins[0] - results[0]).abs().mean()
        call.makes_half = any(x.dtype in ops.WIDE for x in (*results, *written))
        call.flops = ops.count_flops(entry.op, args, kwargs, result)
        is_half = call.makes_half or any(x.is_half for x in entry.reads)
        for block in entry.writes:
            block.is_computed, block.is_half = True, is_half or block.is_half
            block.is_gradient = call.in_backward and any(x.is_gradient for x in entry.reads)
        if is_half and not (entry.outer or call.makes_half or call.in_backward or call.is_cast):
            self._note_promotion(entry, inputs, results)
        is_sum = (call.flops or call.op in _SUMS) and not call.in_backward
        is_sum = is_sum and call.op not in _OVER_CHANNELS
        if is_sum and twins and results[0].dtype == torch.float16 and twins[0].numel():
            entry.extremes = torch.aminmax(twins[0])
        return None

    def _keep_twin(self, entry: Entry, tensor: Tensor, twin: Tensor) -> None:
        try:
            self.twins.keep(tensor, twin)
        except (torch.OutOfMemoryError, MemoryError):
            self.drop_twins()
            entry.has_twins = False

    def _note_promotion(self, entry: Entry, inputs: list[Tensor], results: list[Tensor]) -> None:
        promotions = self.tape.promotions
        earlier = (promotions.get(x.untyped_storage()) for x in inputs if is_dense(x))
        line = (
            entry.call.users_line
            if any(map(ops.is_half, inputs))
            else next(filter(None, earlier), None)
        )
        promotions.update((x.untyped_storage(), line) for x in results if line and is_dense(x))

    def _add_blank(self, result: Any) -> None:
        for tensor in ops.op_tensors([result]):
            if is_dense(tensor) and not tensor.is_meta and self.tape.block_of(tensor) is None:
                self.tape.add_block(tensor).is_blank = True

    def _add_dropout(self, call: Call, args: Any, result: Any, has_graph: bool) -> None:
        """Record dropout as a product with its mask, which is what its backward op computes."""
        (tensor, rate, *_), (output, mask) = args, result
        op = torch.ops.aten.native_dropout_backward.default
        args = tensor, mask, 1 / (1 - rate) if rate < 1 else 0.0
        if entry := self._add(call, op, args, {}, [], has_graph):
            exact = self._twin_result(entry, op, args, {}, [tensor])
            self._add_results(entry, args, {}, [tensor], [], output, exact)

    def _leave_out(
        self, call: Call, facts: OpFacts, inputs: list[Tensor], written: list[Tensor]
    ) -> After:
        """Take an op that must not run again: it is random, a collective, or not torch's own.

        What goes into it is compared with fp32, and what comes out is taken as given.
        """
        is_collective = facts.namespace in _COLLECTIVES
        computed = [x for x in inputs if (block := self.tape.block_of(x)) and block.is_computed]
        is_half = any(self._view(x).block.is_half for x in computed)
        fills = facts.is_seeded and (written or facts.name.endswith("_like"))
        if is_half and not (fills or call.in_backward):
            for tensor in filter(Tensor.is_floating_point, computed):
                self.mark("output", f"the input of {facts.name} at {call.line}", tensor, True)
        unseen = None
        if is_half and facts.namespace not in (*_REPEATABLE, *_COLLECTIVES):
            unseen = f"{facts.namespace}::{facts.name} at {call.line} cannot be run in fp32"
        if is_collective:
            written = inputs
            for tensor in written:
                self.tape.before_write(tensor)
        as_given = self._as_given(written, unseen, takes_results=True)
        if not (is_collective and any(self._view(x).block.is_gradient for x in computed)):
            return as_given

        def receive_gradients(result: Any) -> None:
            as_given(result)
            for block in filter(None, map(self.tape.block_of, ops.op_tensors([written, result]))):
                block.is_gradient = block.is_computed = block.dtype.is_floating_point

        return receive_gradients

    def _as_given(
        self, written: list[Tensor], unseen: str | None = None, takes_results: bool = False
    ) -> After:
        """Return what makes later ops take the results of one that is not on the tape as given."""

        def after(result: Any) -> None:
            results = ops.op_tensors([result]) if takes_results else []
            for tensor in (*written, *results):
                self.twins.forget(tensor)
                self.tape.forget(tensor)
                if takes_results:  # a collective's result may come later, so it is not copied
                    self.tape.add_input(tensor, may_copy=False).unseen = unseen

        return after


def _is_view_of_a_leaf(tensor: Tensor) -> bool:
    return torch_private.view_base(tensor).grad_fn is None
