"""Follow a script's modules and ops: decide what is recorded, and keep the tape short."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, is_dense, map_tensors, named_leaves, tensors_in
from amp_zoo.precision.torch_private import watching
from amp_zoo.precision.torch_private.ops import facts_of, is_capturing_graph
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe import ops, reads
from amp_zoo.probe.calls import CallSites
from amp_zoo.probe.events import Audience, Forward
from amp_zoo.probe.frames import UNKNOWN, running_lines
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.mode import SwitchedMode
from amp_zoo.probe.module_facts import ModuleFacts
from amp_zoo.probe.names import ModuleNames
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.steps import Loop
from amp_zoo.probe.tape import Block, Entry, Mark, OuterCall, View, entries_in
from amp_zoo.probe.writer import Writer

_CALLS_ON_THE_TAPE = 16  # of outermost modules, before those that no backward awaits are dropped
_MOST_ITEMS = 200_000  # likewise, for code that calls no module
_MOST_BYTES = 1 << 26  # likewise, while weights are being loaded and cast


@dataclasses.dataclass(eq=False)
class _Awaited:
    """An output whose backward is still to come. The graph holds this, so both die together."""

    call: OuterCall
    recorder: weakref.ref["Recorder"]
    is_done: bool = False

    def see_backward(self, gradients: Any) -> None:
        self.is_done = not getattr(self.recorder(), "retains_graph", False)


class Recorder(SwitchedMode):
    """The dispatch mode, and the wrapper of all modules' calls.

    Attributes:
        is_recording: Whether ops go onto the tape. `record` and `stop_recording` change it.
        always_records: Whether `stop_recording` is ignored.
        keeps_values: Whether the tape keeps all that any live tensor comes from, as for a KV cache.
        shows_ops: Whether the audience is told of the ops between modules. See `show_ops`.
        shows_optimizer: Whether it is told of the ops of the running optimiser step.
        see_output: If set, it is given the output of every module, also of the inner ones.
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
        self.cache = self._blocks_entered = 0
        self.keeps_values = self.retains_graph = self.in_optimizer = self.shows_optimizer = False
        self.has_seen_a_model = False
        self._audience, self._loop = audience, loop
        self._forward: Forward | None = None  # the one that is running
        self._facts: weakref.WeakKeyDictionary[nn.Module, ModuleFacts]
        self._facts = weakref.WeakKeyDictionary()
        self._awaited: weakref.WeakSet[_Awaited] = weakref.WeakSet()
        self._looks_inside = self._skips_modules = False
        self._calls, self._most_calls = 0, _CALLS_ON_THE_TAPE

    # What is recorded

    @property
    def is_wanted(self) -> bool:
        if self.in_optimizer:
            return self.shows_optimizer
        is_between = self._forward is None or self._looks_inside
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

    def shorten_tape(self, keeps_graphs: bool = False) -> bool:
        """Drop all that no backward pass awaits. Return whether anything is left.

        What stays is, for example, a GAN's fakes after the critic's step.
        """
        if not (self.is_recording or self.writer.tape.items):  # as in most steps of a long job
            self._calls = 0
            return False
        tape, awaited = self.writer.tape, {x.call for x in self._awaited if not x.is_done}
        needed: set[Any] = set()
        for entry in entries_in(tape.items if awaited or keeps_graphs else ()):
            follows = keeps_graphs or not needed.isdisjoint(entry.reads)
            if entry.outer in awaited or (entry.has_graph and follows):
                needed.update(entry.writes)
        tape.keep_only(needed & tape.live_blocks(), awaited)
        if len(tape.items) > _MOST_ITEMS // 2:
            tape.keep_only(set(), set())
        self._calls, self._most_calls = 0, max(_CALLS_ON_THE_TAPE, len(awaited))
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
        is_between = self._forward is None or self._looks_inside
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
        if self.always_records and (self._forward or live_bytes.holds_any(ops.op_tensors(args))):
            live_bytes.add(ops.op_tensors([result]))
        tape = self.writer.tape
        is_long = len(tape.items) > _MOST_ITEMS or (
            tape.input_bytes > _MOST_BYTES and not self._facts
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
        elif block.is_half and self._forward is None:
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

    # Modules

    def call_module(self, stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Answer `nn.Module.__call__`."""
        if torch.compiler.is_compiling() or self._skips_modules or torch.jit.is_tracing():
            return stock(module, *args, **kwargs)
        if (forward := self._enter(module, args, kwargs)) is None:
            return stock(module, *args, **kwargs)
        try:
            result = stock(module, *args, **kwargs)
        except BaseException:
            self._leave(module, forward, None, has_raised=True)
            raise
        return self._leave(module, forward, result)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Forward | bool | None:
        """Return the `Forward` of an outermost call, True for an inner one, or None for others."""
        if not self.is_following:
            self._see_other_thread(module)
            if not self.is_following:
                return None
        if self.sites.depth or torch_private.IN_BACKWARD:
            self.sites.enter(name := self.names.learn(module))
            if self.is_recording and name:
                self._mark_module("enter", name, args[:1])
            return True
        if not self._audience.is_listening:
            return None
        with self.paused():
            inputs = [x for x in tensors_in((args, kwargs)) if is_plain(x)]
            forward = self._begin_forward(module, inputs)
        self._forward = forward
        self._skips_modules = not (self.is_recording or self.see_output)
        self.refresh()
        return forward

    def _see_other_thread(self, module: nn.Module) -> None:
        """Follow a thread that runs the first model. A loader's transforms have no weights."""
        is_first = not any(x.device_type for x in list(self._facts.values()))
        is_elsewhere = self.is_started and not self.is_in_own_thread
        if is_first and is_elsewhere and self._audience.is_listening:
            self.start() if next(module.parameters(), None) is not None else None

    def _begin_forward(self, module: nn.Module, inputs: list[Tensor]) -> Forward:
        name, self.in_optimizer = self.names.learn(module), False  # one that raised never ended
        if (facts := self._facts.get(module)) is None:
            facts = self._facts[module] = ModuleFacts.of(module)
            # Their loading is no part of a pass.
            for weight in filter(is_plain, module.parameters()):
                self.writer.tape.forget(weight)
                self.writer.twins.forget(weight)
        self.device_type = facts.device_type or self.device_type
        self.see_autocast()
        self._calls += 1
        if self._calls > self._most_calls and not (self.keeps_values or self.shorten_tape()):
            self.stop_recording()
        line, caller = running_lines()
        call = OuterCall(name, caller or line or UNKNOWN, self.autocast is not None)
        forward = Forward(
            module, call, facts.signature, inputs, torch.is_grad_enabled(), facts.has_half_weights
        )
        forward.is_half = call.in_autocast or facts.has_half_weights or _has_half(inputs)
        forward.blocks_entered = self._blocks_entered
        if forward.has_weights:
            self.has_seen_a_model = True
            self._loop.before_forward(call.line)
        self._audience.emit("before_forward", forward)
        self.sites.enter(name)
        self.writer.outer, self._looks_inside = call, facts.has_half_buffers
        if self.is_recording:
            forward.is_recorded = True
            views = [self.writer.tape.view_of(x) for x in inputs]
            self.writer.tape.items.append(Mark("enter", name or "", views, call, is_outermost=True))
        return forward

    @torch.compiler.disable
    def _leave(
        self, module: nn.Module, forward: Forward | bool, result: Any, has_raised: bool = False
    ) -> Any:
        self.sites.leave()
        if self.is_recording and (name := self.names.learn(module)) and not has_raised:
            self._mark_module("leave", name, result)
        if self.see_output is not None and not (has_raised or torch_private.IN_BACKWARD):
            with self.paused():
                self.see_output(module, result)
        if not isinstance(forward, Forward):
            return result
        self._forward, self._looks_inside, self._skips_modules = None, False, False
        # An earlier call without gradients from the same line would only keep its batch alive.
        others = [x for x in self.forwards if x.has_graph or x.call.line != forward.call.line]
        self.forwards = [*others[1 - _CALLS_ON_THE_TAPE :], forward]
        if not has_raised:
            with self.paused():
                result = self._end_forward(forward, result)
        self.writer.outer = None
        self.refresh()
        return result

    def _end_forward(self, forward: Forward, result: Any) -> Any:
        outputs = {
            path: x for path, x in named_leaves(f"{forward.name}'s output", result) if is_plain(x)
        }
        forward.outputs = outputs
        forward.has_graph = any(x.requires_grad for x in outputs.values())
        forward.is_half |= forward.blocks_entered != self._blocks_entered
        forward.is_half |= _has_half(list(outputs.values()))
        if forward.is_recorded:
            self.guarded(self._mark_outputs, forward)
        self._audience.emit("after_forward", forward)
        mended = {id(outputs[path]): x for path, x in forward.mended.items()}
        forward.end()
        if not mended:
            return result
        return map_tensors(
            lambda x: self._replace(x, mended[id(x)]) if id(x) in mended else x, result
        )

    def _mark_outputs(self, forward: Forward) -> None:
        items = self.writer.tape.items
        with torch.no_grad():
            marks = [self.writer.mark("output", name, x) for name, x in forward.outputs.items()]
        forward.recording = functools.cache(functools.partial(Recording.of, items, marks))
        for node in {x.grad_fn for x in forward.outputs.values() if x.grad_fn is not None}:
            self._awaited.add(awaited := _Awaited(forward.call, weakref.ref(self)))
            node.register_prehook(awaited.see_backward)

    def _replace(self, output: Tensor, values: Tensor) -> Tensor:
        """Return a tensor that has an output's place in the graph, and other values."""
        replacement = output.to(values.dtype, copy=True)
        replacement.data.copy_(values)
        self.writer.tape.add_input(replacement)
        return replacement

    def _mark_module(self, kind: Any, name: str, value: Any) -> None:
        tape = self.writer.tape
        if self.writer.outer and not torch_private.IN_BACKWARD:
            tensors = (x for x in tensors_in(value) if is_plain(x))
            views = [View.of(x, tape.block_of(x) or Block.like(x)) for x in tensors]
            tape.items.append(Mark(kind, name, views, self.writer.outer))

    def see_cast(self, module: nn.Module) -> None:
        """Note that a module's weights may have changed their dtype or their device."""
        self._facts.pop(module, None)

    # Autocast, and code that cannot be followed

    def see_autocast(self, entered_on: str | None = None) -> None:
        """Note autocast's state. `entered_on` is the device of an enabled block that has begun."""
        if entered_on:
            self._blocks_entered += 1
            self.autocast_devices.add(entered_on)
            if not self._facts:  # no module has told the device yet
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


def _has_half(tensors: list[Tensor]) -> bool:
    return any(x.dtype in HALF_DTYPES for x in tensors)


watching.never_compile_on_its_own(Recorder.call_module)
