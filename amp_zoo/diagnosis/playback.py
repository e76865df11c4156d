"""Run a recorded pass again, op by op, in whatever precision a diagnosis asks for.

None of the script's Python runs. So what that decided stays as it was: its branches, its random
numbers, the numbers that it read with `item()`, and what other ranks sent.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.budget import Budget
from amp_zoo.diagnosis.noise import Noise, rounded_by_any_amp
from amp_zoo.diagnosis.outputs import LAYERS, OutputRecorder
from amp_zoo.diagnosis.subject import Outcome, Subject
from amp_zoo.diagnosis.tape_memory import Memory, Schedule
from amp_zoo.diagnosis.trace import Handler, MeasurementError, Trace, as_handler
from amp_zoo.precision.tensors import stored_values
from amp_zoo.precision.tf32 import tf32_allowed
from amp_zoo.precision.torch_private.ops import below_autograd
from amp_zoo.probe import ops
from amp_zoo.probe.calls import Call, is_inside
from amp_zoo.probe.frames import Line, error_text
from amp_zoo.probe.ops import WIDE
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, Mark, View

aten = torch.ops.aten


class Playback(Subject):
    """A recorded pass, as a subject of diagnosis.

    Args:
        recording: The ops.
        modules: The script's, by the names that the ops have for them. They are never called.
        budget: Counts the passes.
        saves_memory: Whether to use no more of the device than the script's own pass did.

    Attributes:
        backward_in_autocast: If false, backward runs as it would outside any autocast block.
        inner_scale_factor: Multiplies the loss scale of the outputs that go into `autograd.grad`.
        fp32_lines: The places whose ops run in fp32, as they do in an island.
        see_output: If set, it is given each output with its name.
    """

    def __init__(
        self,
        recording: Recording,
        modules: Mapping[str, nn.Module],
        budget: Budget,
        saves_memory: bool = False,
    ) -> None:
        super().__init__(modules, recording.device, budget, users_set=[])
        self.recording = recording
        self.has_raised = any(x.error for x in recording.entries)
        self.is_evaluating = self.has_raised or not recording.has_backward
        self.backward_in_autocast, self.inner_scale_factor = True, 1.0
        self.see_output: Callable[[str, Tensor], None] | None = None
        self.fp32_lines: Collection[Line | None] = ()
        self.is_suspect = recording.has_lost_angles
        self.schedule = Schedule(recording, saves_memory)
        self.fixed_choices = recording.shaping_choices()

    def run(
        self,
        handler: Handler | None,
        dtype: torch.dtype | None = None,
        keep: Sequence[str] = (),
        scale: float = 1.0,
        prepare: Callable[[Trace], None] = lambda trace: None,
        noise: Noise | None = None,
    ) -> Outcome:
        trace = Trace(handler or as_handler(), self.modules)
        outcome = Outcome(trace, scale)
        # The flags of TF32 are the whole process's, so they are left alone where it has no effect.
        exact = tf32_allowed(False) if self.device.type == "cuda" else contextlib.nullcontext()
        with self._one_pass(trace), exact, below_autograd():
            prepare(trace)
            _Pass(self, outcome, dtype, keep, noise).run()
        return outcome

    def as_recorded(self, scale: float | None = None) -> Outcome:
        """Run the pass as the script did, or at another loss scale."""
        self.budget.activity = "running the recorded step"
        dtype = self.recording.dtype or torch.float16
        return self.run(None, dtype, scale=self.recording.scale if scale is None else scale)

    @functools.cached_property
    def rounded_weights(self) -> set[Block]:
        matrices = [x for x in self.recording.blocks if x.layer is not None]
        known = [x for x in matrices if isinstance(self.modules.get(x.layer or ""), LAYERS)]
        return set(rounded_by_any_amp(matrices, known, lambda x: x.size))


class _Pass:
    """One run through a recording. An op runs in its recorded dtypes, or else all in fp32."""

    def __init__(
        self,
        playback: Playback,
        outcome: Outcome,
        dtype: torch.dtype | None,
        keep: Sequence[str],
        noise: Noise | None,
    ) -> None:
        self._playback, self._outcome, self._trace = playback, outcome, outcome.trace
        self._noise, self._is_fp32 = noise, dtype is None
        self._other_half = {playback.recording.dtype: dtype} if dtype else {}
        named = [x for x in playback.modules if any(fnmatchcase(x, pattern) for pattern in keep)]
        self._kept = {x for x in playback.modules if any(is_inside(x, y) for y in named)}
        self._memory = Memory(playback.schedule)
        self._calls: dict[Call, Call] = {}  # this pass's, by the recorded ones
        self._in_fp32: set[Call] = set()  # recorded calls that were half, or took half
        self._names: Counter[str] = Counter()
        self._outputs = OutputRecorder(self._trace, adds_outputs=False)
        outcome.take_outputs_from(self._outputs)

    def run(self) -> None:
        factor = self._outcome.scale / self._playback.recording.scale
        for block in self._playback.recording.received_gradients():
            self._memory.put(block, self._memory.own(block) * factor)
        for index, item in enumerate(self._playback.recording.items):
            self._playback.budget.check_time()
            try:
                if isinstance(item, Entry):
                    self._run_entry(item)
                elif item.kind == "seed" and not math.isfinite(self._outcome.losses["loss"]):
                    return
                else:
                    getattr(self, f"_at_{item.kind}")(item)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                if isinstance(item, Entry) and item.error is not None:
                    self._outcome.error = error
                elif self._trace.own_error is None:  # the script did not raise here
                    raise MeasurementError(error_text(error)) from error
                return
            self._memory.after(index)

    # Ops

    def _run_entry(self, entry: Entry) -> None:
        is_fp32 = self._runs_in_fp32(entry)
        if is_fp32:
            self._in_fp32.add(entry.call)
        for block in entry.writes:
            if block in entry.reads:
                self._make_writable(entry, block, is_fp32)

        def convert(value: Any) -> Any:
            if isinstance(value, View):
                return self._argument(entry, value, is_fp32)
            return self._other_half.get(value, value) if isinstance(value, torch.dtype) else value

        args, kwargs = ops.map_arguments(convert, entry.args, entry.kwargs)
        if is_fp32:
            args, kwargs = ops.widened_arguments(entry.op, args, kwargs)
        if getattr(entry.call.origin, "scale", None) and "loss" not in self._outcome.losses:
            args[0] = args[0] * self._playback.inner_scale_factor
        call = self._calls[entry.call] = self._copy(entry.call)
        with torch.set_grad_enabled(entry.grad_enabled):  # an RNN keeps more if it is on
            results = ops.op_tensors([self._trace.run(call, entry.op, args, kwargs)])
        for view, result in zip(entry.results, results, strict=False):
            if view is not None:
                self._store(entry, view, result)

    def _runs_in_fp32(self, entry: Entry) -> bool:
        """Decide as autocast, an fp32 set and torch's promotion of dtypes would."""
        call, origin = entry.call, entry.call.origin
        if self._is_fp32 or call.module in self._kept or call.line in self._playback.fp32_lines:
            return True
        widened = [x for x in entry.reads if self._memory.is_widened(x)]
        if any(x in entry.writes for x in widened):
            return True
        if call.in_backward and origin is not None and origin in self._calls and not origin.scale:
            was_fp32 = not (origin.makes_half or origin.is_cast)
            is_outside = was_fp32 and not self._playback.backward_in_autocast
            return origin in self._in_fp32 or is_outside
        makes_half_anyway = call.is_cast or (call.flops and entry.in_autocast)
        return bool(widened) and not (call.makes_half and makes_half_anyway)

    def _argument(self, entry: Entry, view: View, is_fp32: bool) -> Tensor:
        tensor, block = self._memory.tensor(view), view.block
        dtype = self._dtype_for(view.dtype, is_fp32)
        if tensor.dtype != dtype:
            tensor = (
                self._cast(entry.call, tensor, dtype) if block.is_computed else tensor.to(dtype)
            )
        is_weight = self._noise and block in self._playback.rounded_weights
        if self._noise and is_weight and block not in entry.writes:
            return tensor if block.layer in self._noise.spared else self._noise.disturbed(tensor)
        return tensor

    def _dtype_for(self, recorded: torch.dtype, is_fp32: bool) -> torch.dtype:
        return (WIDE if is_fp32 else self._other_half).get(recorded, recorded)

    def _make_writable(self, entry: Entry, block: Block, is_fp32: bool) -> None:
        values, dtype = self._memory.own(block), self._dtype_for(block.dtype, is_fp32)
        if values.dtype != dtype:
            self._memory.put(block, self._cast(entry.call, values, dtype))

    def _store(self, entry: Entry, view: View, result: Tensor) -> None:
        call = entry.call
        if entry in self._playback.fixed_choices and view.block.values is not None:
            if not call.in_backward:  # the script's own result goes on, and this one is compared
                self._add_output(f"the result of {call.friendly_op} at {call.line}", result)
            return
        if self._noise and self._noise.in_gradients and call.in_backward and call.flops:
            result = self._noise.disturbed(result)
        if (target := self._memory.adopt(view, result)) is not None:
            self._trace.run(self._copy(call), aten.copy_.default, (target, result), {})

    def _cast(self, place: Call, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        call = self._copy(place)
        call.op = "_to_copy"
        return self._trace.run(call, aten._to_copy.default, (tensor,), {"dtype": dtype})

    def _copy(self, recorded: Call) -> Call:
        modules = self._playback.modules
        return Call(
            recorded.op,
            recorded.module if recorded.module in modules else None,
            recorded.line,
            recorded.caller,
            in_backward=recorded.in_backward,
            origin=self._calls.get(recorded.origin) if recorded.origin else None,
            applied_in=recorded.applied_in if recorded.applied_in in modules else None,
            function=recorded.function,
        )

    # Marks

    def _at_enter(self, mark: Mark) -> None:
        new_inputs = self._playback.recording.new_inputs.get(mark, ())
        for view, tensor in zip(mark.views, new_inputs, strict=False):
            if tensor is not None and self._memory.has(view.block):
                self._memory.overwrite(view, tensor)
        if (module := self._playback.modules.get(mark.name)) is not None:
            known = [self._memory.tensor(x) for x in mark.views[:1] if self._memory.has(x.block)]
            self._trace.enter(mark.name, module, known)

    def _at_leave(self, mark: Mark) -> None:
        if (module := self._playback.modules.get(mark.name)) is None or not self._trace.depth:
            return
        views = [x for x in mark.views if self._memory.has(x.block)]
        outputs = [self._memory.tensor(x) for x in views]
        replaced = self._trace.leave(mark.name, module, outputs)
        for view, old, new in zip(views, outputs, replaced, strict=True):
            if new is not old:  # an observer has rounded it
                place = self._trace.maker_of(old) or Call("_to_copy", mark.name, None)
                self._memory.put(
                    view.block, self._cast(place, self._memory.own(view.block), new.dtype)
                )

    def _at_output(self, mark: Mark) -> None:
        tensor = self._memory.tensor(mark.views[0])
        if self._playback.see_output:
            self._playback.see_output(mark.name, tensor)
        self._add_output(mark.name, tensor)

    def _add_output(self, name: str, tensor: Tensor) -> None:
        self._names[name] += 1
        which = f" (call {self._names[name]})" * (self._names[name] > 1)
        self._outputs.add(name + which, self._exact(tensor))

    def _at_loss(self, mark: Mark) -> None:
        loss = self._exact(self._memory.tensor(mark.views[0]))
        term = self._trace.run(Call("sum", None, None), aten.sum.default, (loss,), {})
        self._outcome.add_loss("loss", term, mark.views[0].dtype)

    def _at_seed(self, mark: Mark) -> None:
        """Begin backward at this pass's loss scale, in place of the script's."""
        factor = self._outcome.scale / self._playback.recording.scale
        for block in mark.reads:
            seed = ops.widened(self._memory.own(block))
            call = Call("mul", None, None, in_backward=True)
            self._memory.put(block, self._trace.run(call, aten.mul.Tensor, (seed, factor), {}))
            call.is_scaled = True

    def _at_gradient(self, mark: Mark) -> None:
        gradient, gradients = self._memory.tensor(mark.views[0]), self._outcome.gradients
        self._outcome.makers[mark.name] = self._trace.maker_of(gradient)
        gradient = stored_values(self._exact(gradient))
        earlier = gradients.get(mark.name)
        gradients[mark.name] = gradient if earlier is None else earlier + gradient

    def _exact(self, tensor: Tensor) -> Tensor:
        """Cast a half result to fp32 where the handler sees it, so a widened op gives its own."""
        if tensor.dtype not in WIDE:
            return tensor
        place = self._trace.maker_of(tensor) or Call("_to_copy", None, None)
        return self._cast(place, tensor, WIDE[tensor.dtype])
