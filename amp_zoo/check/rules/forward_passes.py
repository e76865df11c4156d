"""Examine what is computed without a backward pass: evaluation, inference, and values that are read."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.examiner import Examination, Obstacle
from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import WRECKING_KINDS, Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.precision.torch_private import copy_all
from amp_zoo.probe.events import Forward
from amp_zoo.probe.frames import Line, users_line
from amp_zoo.probe.recording import Recording

_MOST_KINDS = 32  # of calls that are compared with fp32
_MOST_FAILURES = 3  # that are diagnosed; those that a fix has cured do not count
_MANY_LAYERS, _FEW_BATCHES = 10, 30
_WITHOUT_GRADIENTS = "In a pass without gradients: "
_AGREE = "Passes without gradients, such as evaluation, agree with fp32 on their first batch."


class ForwardPasses(Rule):
    kinds = MODEL_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._done: set[Any] = set()
        self._too_early: set[Any] = set()
        self._failures, self._failed_step = 0, -2
        self._was_recording = self._had_twins = False
        self._saved_buffers: list[Tensor] = []
        self._without_backward: tuple[Any, Line] | None = None  # while the script has run none

    def before_forward(self, forward: Forward) -> None:
        if self.examiner.fixes:  # a call that gives NaN will have spoiled them
            self._saved_buffers = [x.clone() for x in _statistics(forward.module)]
        self._was_recording = self.recorder.is_recording
        self._had_twins = self.recorder.writer.keeps_twins
        is_new = _kind_of(forward) not in self._done and not self._is_too_early(forward)
        if is_new and not forward.grad_enabled and len(self._done) <= _MOST_KINDS:
            self.recorder.record(with_twins=True)

    def after_forward(self, forward: Forward) -> Results:
        if forward.has_graph and not self.loop.backward_passes and forward.is_half:
            self._without_backward = forward.recording, forward.call.line
        # A training pass is diagnosed with its loss, unless that is too late for the fix.
        if forward.is_half and (self.examiner.fixes or not forward.has_graph):
            if not all(map(_is_finite, forward.outputs.values())):
                yield from self._examine_failed_call(forward)
            elif not (forward.has_graph or _kind_of(forward) in self._done):
                yield from self._examine_first(forward)
        elif not forward.has_graph:
            self._done.add(_kind_of(forward))
        if not self._was_recording and not forward.grad_enabled:
            self.recorder.stop_recording()
        elif not self._had_twins and not forward.grad_enabled:
            self.recorder.writer.drop_twins()

    def before_backward(self, backward: Any) -> None:
        self._without_backward = None

    def on_read(self, tensor: Tensor) -> Results:
        """A script that looks at a NaN may exit, or take the next batch, without backward."""
        if self._failed_step >= self.loop.step - 1 or _is_finite(tensor):
            return
        line = users_line()
        recording = self.recorder.recording_of(tensor, f"what the script reads at {line}")
        # What is scaled overflows now and then, on purpose.
        if recording and not recording.is_scaled_inside:
            yield from self._examine_failure(recording, line, "").results

    def on_end(self) -> Results:
        """Examine inference that leaves autograd on."""
        recording, line = self._without_backward or (None, None)
        if recording and line and not self.record.findings:
            yield from _verdict(line, line, self.examiner.examine(recording(), line))

    def _is_too_early(self, forward: Forward) -> bool:
        return _kind_of(forward) in self._too_early and _is_unconverged(forward.module)

    def _examine_first(self, forward: Forward) -> Results:
        """Compare an evaluation with fp32, as a wrong box or token index is finite all the same."""
        kind, line = _kind_of(forward), forward.call.line
        if self._is_too_early(forward) or self.record.has_found(*WRECKING_KINDS):
            return
        if len(self._done) > _MOST_KINDS:
            yield Gap("forwards", f"over {_MOST_KINDS} kinds of calls run without gradients.")
            return
        if forward.recording is None:  # its weights are frozen, but autograd is on
            self.recorder.record()
            yield _gap(kind, line, "it ran while nothing was recorded")
            return
        recording = forward.recording()
        if recording.dtype is None or not forward.outputs:
            self._done.add(kind)
            yield Covered(kind)
            return
        result = self.examiner.examine(recording, line, prefix=_WITHOUT_GRADIENTS)
        if (result.has_fault or result.obstacle) and _is_unconverged(forward.module):
            self._too_early.add(kind)
            yield _too_early(line)
            return
        self._done.add(kind)
        self.examiner.keep(kind, recording)
        yield from _verdict(kind, line, result)

    def _examine_failed_call(self, forward: Forward) -> Results:
        line = forward.call.line
        if _is_unconverged(forward.module):
            yield _too_early(line)
            return
        recording = forward.recording() if forward.recording else None
        for has_backward in (False, True):
            recording = recording or self.examiner.recall([forward], has_backward)
        lead = "The output is not finite. " if forward.has_graph else _WITHOUT_GRADIENTS
        result = self._examine_failure(recording, line, lead)
        yield from result.results
        if result.fixed and recording:
            try:
                cured = self.examiner.cured_outputs(recording, result.fixed)
            except Obstacle:
                return
            forward.mended = {name: cured[name] for name in forward.outputs if name in cured}
            # `.data` has its own version counter, so the graph stays valid.
            copy_all([x.data for x in _statistics(forward.module)], self._saved_buffers)
            self.loop.mended_step = self.loop.step

    def _examine_failure(self, recording: Recording | None, line: Line, lead: str) -> Examination:
        """Diagnose a result that is not finite."""
        if self._failures >= _MOST_FAILURES or self.record.has_found(*WRECKING_KINDS):
            return Examination()
        result = Examination(obstacle="it was not recorded")
        if recording:
            result = self.examiner.examine(recording, line, prefix=lead, has_failed=True)
        self._failures += not result.fixed
        self._failed_step = -2 if result.fixed else self.loop.step
        if result.has_fault:
            self.loop.not_finite_step = self.loop.step
        elif result.fails_in_fp32:
            text = f"A result at {line} is not finite, and would not be in fp32 either."
            result.results += [Note("not_finite_output", text)] * (not self.record.findings)
        else:
            why = (result.obstacle or "its ops give a finite one when they run again").rstrip(".")
            reason = f"a result at {line} is not finite. No cause was found for that, as {why}."
            result.results.append(Gap("failed forward", reason))
        return result


def _kind_of(forward: Forward) -> Any:
    return forward.call.line, forward.signature, forward.call.in_autocast, forward.has_half_weights


def _gap(kind: Any, line: Line, why: str) -> Gap:
    return Gap(kind, f"the call at {line} was not compared with fp32, as {why.rstrip('.')}.")


def _verdict(kind: Any, line: Line, result: Examination) -> Results:
    yield from result.results
    if result.obstacle:
        yield _gap(kind, line, result.obstacle)
    else:
        yield Covered(kind, None if result.has_fault else _AGREE)


def _too_early(line: Line) -> Note:
    text = f"The evaluation at {line} says nothing yet, as BatchNorm has seen too few batches."
    return Note("early_evaluation", text)


def _is_unconverged(model: nn.Module) -> bool:
    """Return whether a deep model is in eval mode before its BatchNorm statistics have converged."""
    if model.training:
        return False
    counts = [x for name, x in model.named_buffers() if name.endswith("num_batches_tracked")]
    return len(counts) >= _MANY_LAYERS and 0 < int(counts[0]) < _FEW_BATCHES


def _statistics(model: nn.Module) -> list[Tensor]:
    """Return the buffers of the BatchNorm layers that a forward pass may write."""
    layers = [x for x in model.modules() if x.training and hasattr(x, "running_mean")]
    buffers = (x for layer in layers for x in layer.buffers(recurse=False))
    return [x for x in buffers if not torch.nn.parameter.is_lazy(x)]


def _is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN and no +inf. Masks are filled with -inf on purpose."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    return float(tensor.detach().max()) < math.inf
