"""Diagnose a result that is not finite before any backward pass sees it, and with `fix` mend it."""

import torch
from torch import Tensor, nn

from amp_zoo.check.examiner import Examination, Obstacle
from amp_zoo.check.record import Gap, Results
from amp_zoo.check.rules.forward_passes import WITHOUT_GRADIENTS, is_unconverged, too_early
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import WRECKING_KINDS, Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.diagnosis.values import is_finite
from amp_zoo.precision.torch_private import copy_all
from amp_zoo.probe.events import Backward, Forward
from amp_zoo.probe.frames import Line, users_line
from amp_zoo.probe.recording import Recording

_MOST_FAILURES = 3  # that are diagnosed; those that a fix has cured do not count


class FailedOutputs(Rule):
    kinds = MODEL_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._failures, self._failed_step = 0, -2
        self._saved_statistics: list[Tensor] = []
        self._awaited: dict[Line, tuple[Forward, list[Tensor]]] = {}  # until the next backward

    def before_forward(self, forward: Forward) -> None:
        if self.examiner.fixes:  # a call that gives NaN will have spoiled them
            self._saved_statistics = [x.clone() for x in _statistics(forward.module)]

    def after_forward(self, forward: Forward) -> Results:
        yield from self._see_abandoned_pass(forward)
        # A training pass is diagnosed with its loss, unless that is too late for the fix.
        is_ours = forward.is_half and (self.examiner.fixes or not forward.has_graph)
        if not is_ours or all(map(is_finite, forward.outputs.values())):
            return
        if is_unconverged(forward.module):
            yield too_early(forward.call.line)
            return
        recording = forward.recording() if forward.recording else None
        for has_backward in (False, True):
            recording = recording or self.examiner.recall([forward], has_backward)
        lead = "The output is not finite. " if forward.has_graph else WITHOUT_GRADIENTS
        result = self._examine(recording, forward.call.line, lead)
        yield from result.results
        if result.fixed and recording:
            self._mend(forward, recording, result.fixed)

    def before_backward(self, backward: Backward) -> None:
        self._awaited.clear()

    def _see_abandoned_pass(self, forward: Forward) -> Results:
        """A script may go on to the next batch after a NaN, in a step that is not recorded."""
        if not (forward.has_graph and forward.is_half and self.loop.backward_passes):
            return
        earlier, outputs = self._awaited.pop(forward.call.line, (None, []))
        if not forward.is_recorded:
            self._awaited[forward.call.line] = (
                forward,
                [x.detach() for x in forward.outputs.values()],
            )
        if earlier and not all(map(is_finite, outputs)):
            recording = self.examiner.recall([earlier], has_backward=True)
            yield from self._examine(
                recording, earlier.call.line, "The output is not finite. "
            ).results
            self.recorder.record()

    def on_read(self, tensor: Tensor) -> Results:
        """A script that looks at a NaN may exit, or take the next batch, without backward."""
        if self._failed_step >= self.loop.step - 1 or is_finite(tensor):
            return
        line = users_line()
        recording = self.recorder.recording_of(tensor, f"what the script reads at {line}")
        # What is scaled overflows now and then, on purpose.
        if recording and not recording.is_scaled_inside:
            yield from self._examine(recording, line, "").results

    def _mend(self, forward: Forward, recording: Recording, patterns: list[str]) -> None:
        """Give the script the outputs that the call has with the cure, computed from its ops."""
        try:
            cured = self.examiner.cured_outputs(recording, patterns)
        except Obstacle:
            return
        forward.mended = {name: cured[name] for name in forward.outputs if name in cured}
        # `.data` has its own version counter, so the graph stays valid.
        copy_all([x.data for x in _statistics(forward.module)], self._saved_statistics)
        self.loop.mended_step = self.loop.step

    def _examine(self, recording: Recording | None, line: Line, lead: str) -> Examination:
        if self._failures >= _MOST_FAILURES or self.record.has_found(*WRECKING_KINDS):
            return Examination()
        result = Examination(obstacle="it was not recorded")
        if recording:
            result = self.examiner.examine(recording, line, lead, has_failed=True)
        self._failures += not result.fixed
        self._failed_step = -2 if result.fixed else self.loop.step
        if recording and not (result.has_fault or result.obstacle):
            result.fails_in_fp32 = self._is_not_finite_in_fp32(recording)
        if result.has_fault:
            self.loop.not_finite_step = self.loop.step
        elif result.fails_in_fp32:
            text = f"A result at {line} is not finite, and is so in fp32 too."
            result.results += [Note("not_finite_output", text)] * (not self.record.findings)
        else:
            why = (result.obstacle or "its ops give a finite one when they run again").rstrip(".")
            reason = f"a result at {line} is not finite. No cause was found for that, as {why}."
            result.results.append(Gap("failed output", reason))
        return result

    def _is_not_finite_in_fp32(self, recording: Recording) -> bool:
        try:
            outputs = self.examiner.measure(recording, lambda x: x.run(None)).outputs
        except Obstacle:
            return False
        return not all(x.is_finite for x in outputs.values())


def _statistics(model: nn.Module) -> list[Tensor]:
    """Return the buffers of the BatchNorm layers that a forward pass may write."""
    layers = [x for x in model.modules() if x.training and hasattr(x, "running_mean")]
    buffers = (x for layer in layers for x in layer.buffers(recurse=False))
    return [x for x in buffers if not torch.nn.parameter.is_lazy(x)]
