"""Follow a script's ops: decide what is recorded, and keep the tape short."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, is_dense
from amp_zoo.precision.torch_private.ops import facts_of, is_capturing_graph
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe import ops, reads
from amp_zoo.probe.calls import CallSites
from amp_zoo.probe.events import Audience, Forward
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.mode import SwitchedMode
from amp_zoo.probe.module_facts import ModuleFacts
from amp_zoo.probe.names import ModuleNames
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.steps import Loop
from amp_zoo.probe.tape import Entry, OuterCall, entries_in
from amp_zoo.probe.writer import Writer

CALLS_ON_THE_TAPE = 16  # of outermost modules, before those that no backward awaits are dropped
_MOST_ITEMS = 200_000  # likewise, for code that calls no module
_MOST_BYTES = 1 << 26  # likewise, while weights are being loaded and cast


@dataclasses.dataclass(eq=False)
class AwaitedOutput:
    """An output whose backward is still to come. The graph holds this, so both die together."""

    call: OuterCall
    recorder: weakref.ref["Recorder"]
    is_done: bool = False

    def see_backward(self, gradients: Any) -> None:
        self.is_done = not getattr(self.recorder(), "retains_graph", False)


class Recorder(SwitchedMode):
    """The dispatch mode. `ModuleCalls` tells it which module is running.

    Attributes:
        is_recording: Whether ops go onto the tape. `record` and `stop_recording` change it.
        always_records: Whether `stop_recording` is ignored.
        keeps_values: Whether the tape keeps all that any live tensor comes from, as for a KV cache.
        shows_ops: Whether the audience is told of the ops between modules. See `show_ops`.
        shows_optimizer: Whether it is told of the ops of the running optimiser step.
        see_output: If set, it is given the output of every module, also of the inner ones.
        forward: The call of an outermost module that is running.
        looks_inside: Whether the audience is told of that call's ops too.
        forwards: The latest calls of outermost modules, since the last backward pass.
        failure: The entry of the latest op that raised.
        autocast: The dtype of the autocast that is on for the model's device, if any.
        cache: Counts how often autocast's cache of half weights has been emptied.
        retains_graph: Whether the running backward pass keeps its graph for another.
    """

    def __init__(self, audience: Audience, loop: Loop, always_records: bool) -> None:
        super().__init__()
        self.names, self.sites = ModuleNames(), CallSites()
        self.writer = Writer(self.sites)
        self.writer.keeps_twins = True
        self.is_recording, self.always_records, self.shows_ops = True, always_records, True
        self.see_output: Callable[[nn.Module, Any], None] | None = None
        self.forwards: list[Forward] = []
        self.failure: Entry | None = None
        self.device_type = "cpu"  # of the latest module's weights, or of the latest autocast
        self.autocast: torch.dtype | None = None
        self.autocast_devices: set[str] = set()
        self.cache = self.blocks_entered = 0
        self.keeps_values = self.retains_graph = self.in_optimizer = self.shows_optimizer = False
        self.has_seen_a_model = False
        self._audience, self._loop = audience, loop
        self.forward: Forward | None = None
        self.module_facts: weakref.WeakKeyDictionary[nn.Module, ModuleFacts]
        self.module_facts = weakref.WeakKeyDictionary()
        self.awaited: weakref.WeakSet[AwaitedOutput] = weakref.WeakSet()
        self.looks_inside = False
        self._calls, self._most_calls = 0, CALLS_ON_THE_TAPE

    # What is recorded

    @property
    def is_wanted(self) -> bool:
        if self.in_optimizer:
            return self.shows_optimizer
        is_between = self.forward is None or self.looks_inside
        return self.is_recording or (self.shows_ops and is_between)

    @property
    def counts_bytes(self) -> bool:
        """Whether `live_bytes` is told of each op's result."""
        return self.always_records

    def record(self, with_twins: bool = False) -> None:
        """Put ops onto the tape from now on, and perhaps compute them in fp32 too."""
        self.is_recording = True
        self.writer.keeps_twins |= with_twins
        self.refresh()

    def stop_recording(self) -> None:
        """Compute no more twins and, unless all is recorded, put no more ops onto the tape."""
        self.writer.drop_twins()
        self.keeps_values = False
        if self.is_recording and not self.always_records:
            self.is_recording = False
            self.writer.tape.keep_only(set(), set())
            self.sites.forget_nodes(before=torch_private.newest_node())
        self.refresh()

    def show_ops(self, shows: bool) -> None:
        self.shows_ops = shows
        self.refresh()

    def enter_optimizer(self, is_inside: bool) -> None:
        """Note that an optimiser begins or ends. Its ops are no part of any pass."""
        self.in_optimizer = is_inside
        self.refresh()

    def count_call(self) -> None:
        """Count a call of an outermost module, and shorten the tape if it has many."""
        self._calls += 1
        if self._calls > self._most_calls and not (self.keeps_values or self.shorten_tape()):
            self.stop_recording()

    def shorten_tape(self, keeps_graphs: bool = False) -> bool:
        """Drop all that no backward pass awaits. Return whether anything is left.

        What stays is, for example, a GAN's fakes after the critic's step.
        """
        if not (self.is_recording or self.writer.tape.items):  # as in most steps of a long job
            self._calls = 0
            return False
        tape, awaited = self.writer.tape, {x.call for x in self.awaited if not x.is_done}
        needed: set[Any] = set()
        for entry in entries_in(tape.items if awaited or keeps_graphs else ()):
            follows = keeps_graphs or not needed.isdisjoint(entry.reads)
            if entry.outer in awaited or (entry.has_graph and follows):
                needed.update(entry.writes)
        tape.keep_only(needed & tape.live_blocks(), awaited)
        if len(tape.items) > _MOST_ITEMS // 2:
            tape.keep_only(set(), set())
        self._calls, self._most_calls = 0, max(CALLS_ON_THE_TAPE, len(awaited))
        self.failure = self.writer.newest = None
        if not tape.items:
            self.writer.twins.clear()
            self.sites.forget_nodes(before=torch_private.newest_node())
        return bool(tape.items)

    def recording_of(self, tensor: Tensor, name: str) -> Recording | None:
        """Return the ops that made a tensor, unless they are not on the tape, or read a `.grad`."""
        block = self.writer.tape.block_of(tensor)
        if block is None or not block.is_computed:
            return None
        if (mark := self.guarded(self.writer.mark, "output", name, tensor)) is None:
            return None
        recording = Recording.of(self.writer.tape.items, [mark])
        self.writer.tape.items.remove(mark)
        return None if recording.reads_gradients else recording

    # Ops

    def handle(self, op: Any, args: Any, kwargs: Any) -> Any:
        facts, waiting = facts_of(op), []
        is_recorded = self.is_recording and not self.in_optimizer
        if facts.is_view:
            if is_recorded:
                self.guarded(self.writer.see_view, facts, args[0])
            return op(*args, **kwargs)
        if is_capturing_graph():
            return op(*args, **kwargs)
        is_training = self._loop.has_built_optimizer
        is_between = self.forward is None or self.looks_inside
        is_shown = self.shows_optimizer if self.in_optimizer else self.shows_ops and is_between
        if is_shown and not torch_private.IN_BACKWARD:
            waiting += self._audience.before_op(op, facts, args, kwargs)
        if is_recorded:
            if reads.reads_its_argument(facts.name, args, kwargs, is_training):
                self.see_read(args[0], leaves_torch=facts.name == "_local_scalar_dense")
            waiting.append(self.guarded(self.writer.before, op, facts, args, kwargs))
        try:
            result = self._run(op, args, kwargs)
        except Exception as error:
            if is_recorded and (entry := self.writer.newest):
                entry.error, self.failure = error, entry
            raise
        for see_result in filter(None, waiting):
            self.guarded(see_result, result)
        if is_recorded and reads.may_hide_an_overflow(facts.name, args, result, is_training):
            self.see_read(result)
        if self.always_records and (self.forward or live_bytes.holds_any(ops.op_tensors(args))):
            live_bytes.add(ops.op_tensors([result]))
        tape = self.writer.tape
        is_long = len(tape.items) > _MOST_ITEMS or (
            tape.input_bytes > _MOST_BYTES and not self.module_facts
        )
        if is_long and not torch_private.IN_BACKWARD:
            self.shorten_tape(keeps_graphs=True)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except torch.OutOfMemoryError:
            if not self.writer.twins:
                raise
        self.writer.drop_twins()  # they took the room that the script needs
        return op(*args, **kwargs)

    def see_read(self, tensor: Tensor, leaves_torch: bool = True) -> None:
        """Take a tensor that the script looks at, as with `item()`, `numpy()` or `isfinite()`."""
        block = self.writer.tape.block_of(tensor)
        if block is None or not block.is_computed or torch_private.IN_BACKWARD:
            return
        if not tensor.is_floating_point():
            block.is_read |= leaves_torch and tensor.dtype != torch.bool
        elif block.is_half and self.forward is None:
            self._audience.emit("on_read", tensor)

    def see_gradients(self, gradients: Iterable[Tensor | None]) -> None:
        storages = (x.untyped_storage() for x in gradients if x is not None and is_dense(x))
        self.writer.tape.gradients.update(storages)

    def guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call code of our own. If that fails, the script goes on, and the tape is emptied."""
        try:
            return function(*args)
        except Exception as error:
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            had_twins = bool(self.writer.twins) or self.writer.keeps_twins
            self.writer.drop_twins()
            self.writer.tape.keep_only(set(), set())
            if not (is_out_of_memory and had_twins):
                self._audience.emit("on_probe_error", error)
            return None

    # Casts, autocast, and code that cannot be followed

    def see_cast(self, module: nn.Module) -> None:
        """Note that a module's weights may have changed their dtype or their device."""
        self.module_facts.pop(module, None)

    def see_autocast(self, entered_on: str | None = None) -> None:
        """Note autocast's state. `entered_on` is the device of an enabled block that has begun."""
        if entered_on:
            self.blocks_entered += 1
            self.autocast_devices.add(entered_on)
            if not self.module_facts:  # no module has told the device yet
                self.device_type = entered_on
        is_on = torch.is_autocast_enabled(self.device_type)
        dtype = torch.get_autocast_dtype(self.device_type) if is_on else None
        self.autocast = dtype if dtype in HALF_DTYPES else None
        self.writer.in_autocast = self.autocast is not None

    def call_unseen(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of Inductor's graphs, whose kernels are no ops."""
        with self.paused():
            result = stock(*args, **kwargs)
            if self.is_recording and self.is_started:
                for tensor in filter(is_plain, ops.op_tensors([result])):
                    self.writer.twins.forget(tensor)
                    self.writer.tape.add_input(tensor).unseen = COMPILED
        return result


COMPILED = (
    "it is compiled, and Inductor's kernels cannot be followed. `python -m amp_zoo.check` runs "
    "it uncompiled"
)
