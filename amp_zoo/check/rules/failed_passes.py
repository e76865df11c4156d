"""Diagnose the training passes that go wrong: a loss or gradients that are not finite."""

import math

from amp_zoo.check.examiner import Examination, Obstacle
from amp_zoo.check.record import Gap, Results
from amp_zoo.check.rules.gradient_range import has_finite_gradients
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import WRECKING_KINDS, Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.precision.loss_scale import SCALE_FLOOR
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.events import Backward, Update, parameters_of
from amp_zoo.probe.recording import Recording

_MOST_FAILURES = 6  # that are diagnosed; those that a fix has cured do not count
_STEPS_RECORDED = 50  # after a failure that was not recorded, as it may come again
_FIRST_LOSSES = 2
_DIVERGED = 1000  # times the first losses
_RESTARTED_SCALE = 1024.0


class FailedPasses(Rule):
    kinds = MODEL_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first_losses: list[float] = []
        self._last_loss = 0.0
        self._latest = Examination()
        self._failures, self._failed_step = 0, -2
        self._records_until = self._dropped_steps = 0

    def after_backward(self, backward: Backward) -> Results:
        if not backward.is_finite:
            # A penalty's scaled gradients overflow until the scale has come down.
            if not backward.has_scaled_gradients_inside:
                yield from self._examine(backward, "The loss is not finite. ", skips_repeats=True)
            self._last_loss = math.nan
        elif math.isfinite(backward.value):
            self._first_losses = [*self._first_losses, abs(backward.value)][:_FIRST_LOSSES]
            self._last_loss = backward.value

    def before_update(self, update: Update) -> Results:
        if update.scaler or update.has_finite_gradients:
            return
        if not self.loop.uses_scaler:  # else it is a routine overflow, which the scaler missed
            yield from self._examine_gradients(1.0, "The gradients are not finite. ")
        if self.examiner.fixes:  # no scaler is there to skip this step
            for parameter in parameters_of(update.optimizer):
                parameter.grad = None
            self._dropped_steps += 1
            text = f"Steps dropped by the fix for their NaN gradients: {self._dropped_steps}."
            yield Note("dropped_steps", text)

    def after_step(self, update: Update) -> Results:
        if not update.is_skipped:
            return
        self._records_until = max(self._records_until, self.loop.step + 2)
        if self.context.histories[update.optimizer].is_suspect():
            self._latest.fixed = []
            lead = f"The loss scale has sunk to {update.scale:g}. "
            yield from self._examine_gradients(update.scale, lead)
            if self._latest.fixed and update.scaler:
                watching.restart_loss_scale(update.scaler, max(update.scale, _RESTARTED_SCALE))

    def before_next_step(self) -> None:
        if self.loop.step < self._records_until:
            self.recorder.record()

    def on_error(self, error: BaseException) -> Results:
        """The script may have stopped at a NaN loss, in a step that was not being recorded."""
        forwards = self.recorder.forwards
        if any(x.is_recorded for x in forwards) or not any(x.has_graph for x in forwards):
            return
        if recording := self.examiner.recall(forwards, has_backward=True):
            result = self.examiner.examine(recording, forwards[-1].call.line)
            yield from result.results if result.has_fault else ()

    def _recording_of(self, backward: Backward) -> Recording | None:
        if backward.recording and not backward.recording().unseen:
            return backward.recording()
        return self.examiner.recall(backward.forwards, has_backward=True) or (
            backward.recording and backward.recording()
        )

    def _examine_gradients(self, scale: float, lead: str) -> Results:
        """Find the pass of this step whose gradients are not finite, and diagnose it."""
        passes = self.context.passes
        if self._failed_step == self.loop.step or not (passes and self._may_examine()):
            return
        suspects = (x for x in reversed(passes) if self._is_not_finite(x, max(scale, SCALE_FLOOR)))
        yield from self._examine(
            passes[0] if len(passes) == 1 else next(suspects, passes[-1]), lead
        )

    def _is_not_finite(self, backward: Backward, scale: float) -> bool:
        if (recording := self._recording_of(backward)) is None:
            return False
        try:
            outcome = self.examiner.measure(recording, lambda x: x.as_recorded(scale))
        except Obstacle:
            return False
        return not has_finite_gradients(outcome)

    def _may_examine(self) -> bool:
        is_explained = self.record.has_found(*WRECKING_KINDS, "backward_inside_autocast")
        return self._failures < _MOST_FAILURES and not is_explained

    def _examine(self, backward: Backward, lead: str, skips_repeats: bool = False) -> Results:
        step, latest = self.loop.step, self._latest
        # The failures of a streak have one cause, unless the last one was mended or not understood.
        is_streak = self._failed_step >= step - 1 and not (latest.obstacle or latest.fixed)
        is_repeat = self._failed_step == step or (is_streak and skips_repeats)
        self._failed_step = step
        if is_repeat or self.loop.mended_step == step or not self._may_examine():
            return
        first = max(self._first_losses, default=0)
        if 0 < _DIVERGED * first < self._last_loss and not self.record.findings:
            self._failures = _MOST_FAILURES  # whatever overflows from now on is an effect
            yield Gap(
                "failure",
                f"step {step} failed after the loss had grown to {self._last_loss:.3g}, so "
                "training diverged first. Try a lower learning rate.",
            )
            return
        result = self._latest = self._diagnose(backward, lead)
        self._failures += not result.fixed
        yield from result.results
        if not result.has_fault and (result.obstacle or not backward.scalings - {0}):
            why = (result.obstacle or "its ops give finite values when they run again").rstrip(".")
            text = f"{lead}No cause was found for that, as {why}."
            if result.fails_in_fp32:
                yield Note("fails_in_fp32", f"Step {step}: {text}")
            else:
                yield Gap("failure", f"step {step} failed. {text}")

    def _diagnose(self, backward: Backward, lead: str) -> Examination:
        if backward.recording is None:
            self._records_until = self.loop.step + _STEPS_RECORDED
        if (recording := self._recording_of(backward)) is None:
            return Examination(obstacle=f"it was not recorded. {_RECORDS_ALL}")
        result = self.examiner.examine(recording, backward.line, lead, has_failed=True)
        if not (result.has_fault or result.obstacle or backward.is_finite):
            result.obstacle = "its ops give a finite loss when they run again"
        if result.obstacle and recording.new_inputs and not result.fails_in_fp32:
            result.obstacle += f", with the labels of an earlier step. {_RECORDS_ALL}"
        return result


_RECORDS_ALL = "`python -m amp_zoo.check` records every step"
