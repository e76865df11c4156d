"""Compare the first training pass of each kind with fp32."""

import collections
import functools
from typing import Any

from amp_zoo.check.examiner import Obstacle
from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.gradient_range import GradientRange
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import WRECKING_KINDS, Context, Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.probe.events import Backward, Forward
from amp_zoo.probe.frames import Line, error_text
from amp_zoo.probe.recording import Recording

_MOST_KINDS = 32  # of passes: a GAN has two, and a lazy penalty makes a third
_FAR_OFF = 0.1
_MOST_TRIES = 3  # for a pass that is recorded and cannot be measured
_LONGEST_WAIT = 100  # steps that are recorded, for a pass that was missed to come again
_STEPS_TO_SETTLE, _FEWEST_TO_SETTLE = 16, 4  # after which a weight's lost gradient is a fault


class TrainingPasses(Rule):
    kinds = MODEL_KINDS | GradientRange.kinds

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._models: set[Any] = set()
        self._tries: collections.Counter[Any] = collections.Counter()  # by kind of pass
        self._done: set[Any] = set()
        self._first_steps: dict[Any, int] = {}  # of each kind that is not done yet
        self._doubts: dict[Any, int] = {}  # the step at which one was raised
        self._latest: dict[Any, tuple[int, Recording, Line]] = {}  # of each doubtful kind

    def before_forward(self, forward: Forward) -> None:
        key = forward.signature, forward.is_half
        if forward.grad_enabled and forward.has_weights and key not in self._models:
            self._models.add(key)
            self.recorder.record(with_twins=True)

    def after_backward(self, backward: Backward) -> Results:
        kind, step = backward.kind, self.loop.step
        if kind in self._done:
            self.recorder.writer.drop_twins()
            return
        if self.record.has_found(*WRECKING_KINDS):
            return
        if kind not in self._first_steps:
            self._first_steps[kind] = step
            yield _gap(
                kind,
                backward.line,
                "its loss was not finite"
                if backward.recording
                else "it ran while nothing was recorded",
            )
        if backward.recording is None or not backward.is_finite:
            return
        if kind in self._doubts:
            self._latest[kind] = step, backward.recording(), backward.line
            if step >= self._doubts[kind] + _STEPS_TO_SETTLE:
                yield from self._settle(kind)
        elif len(self._done) < _MOST_KINDS:
            yield from self._examine(backward, backward.recording())
        else:
            yield _gap(kind, backward.line, f"there are over {_MOST_KINDS} kinds of passes")

    def before_next_step(self) -> None:
        if any(self.loop.step < x + _LONGEST_WAIT for x in self._first_steps.values()):
            self.recorder.record()

    def on_probe_error(self, error: Exception) -> Results:
        reason = (
            f"an op could not be recorded, which is no fault of the script: {error_text(error)}"
        )
        yield Gap("probe", f"{reason}.")

    def on_end(self) -> Results:
        """Settle each doubt on the latest pass, if enough steps have been taken since."""
        for kind, (step, _, _) in list(self._latest.items()):
            if step >= self._doubts[kind] + _FEWEST_TO_SETTLE:
                yield from self._settle(kind)

    def _examine(self, backward: Backward, recording: Recording) -> Results:
        kind, line = backward.kind, backward.line
        if recording.dtype is None and not recording.unseen:
            yield from self._finish(kind, "The model runs in fp32, so it has no half to compare.")
            return
        try:
            inside = list(
                self.context.rules[GradientRange].check_backward_autocast(recording, backward)
            )
            yield from inside
            is_known = any(isinstance(x, Finding) for x in inside)  # it would hide other faults
            examine = functools.partial(self.examiner.examine, backward_in_autocast=not is_known)
            result = examine(recording, line, loss=backward.recorded_loss)
            yield from result.results
            if result.obstacle:
                raise Obstacle(result.obstacle)
            yield from _lost_gradients(recording)
            if not (result.has_fault or is_known):
                yield from self.context.rules[GradientRange].check_underflow(
                    recording, backward, result.screening
                )
        except Obstacle as obstacle:
            self._tries[kind] += 1
            if self._tries[kind] >= _MOST_TRIES:
                self._first_steps.pop(kind)
                self._done.add(kind)
            yield _gap(kind, line, str(obstacle))
            return
        self.examiner.keep(kind, recording)
        if result.doubt:
            self._doubts[kind] = self._first_steps[kind] = self.loop.step
            reason = f"{result.doubt}. That often passes, so run {_STEPS_TO_SETTLE} steps more"
            yield Gap(
                kind, f"a second measurement is still due. In step {self.loop.step}, {reason}."
            )
        else:
            yield from self._finish(kind, None if result.has_fault else _agreement(line, result))

    def _settle(self, kind: Any) -> Results:
        _, recording, line = self._latest.pop(kind)
        result = self.examiner.examine(recording, line, is_second_time=True)
        yield from result.results
        yield from self._finish(kind, None if result.has_fault else _agreement(line, result))
        if result.obstacle:
            yield _gap(kind, line, result.obstacle)

    def _finish(self, kind: Any, text: str | None) -> Results:
        self._done.add(kind)
        self._first_steps.pop(kind, None)
        yield Covered(kind, text)


def _gap(kind: Any, line: Line, why: str) -> Gap:
    return Gap(kind, f"the pass at {line} was not compared with fp32, as {why.rstrip('.')}.")


def _agreement(line: Line, result: Any) -> str:
    if (result.gradient_error or 0) > _FAR_OFF:
        return (
            f"The model: on the first batch at {line}, the gradient is {result.gradient_error:.0%} "
            "off fp32's. No op is to blame, as rounding the weights alone moves it about as far."
        )
    return (
        f"The model: on the first batch at {line}, the loss, the outputs and the gradients agree "
        f"with fp32's (the gradient to {result.gradient_error or 0:.2%})."
    )


def _lost_gradients(recording: Recording) -> Results:
    """Find a layer that runs, with gradients, on a half copy that was cached without any."""
    cached = {}
    for entry in recording.entries:
        call = entry.call
        if call.detaches and entry.in_autocast and entry.reads[0].is_weight:
            cached[entry.writes[0]] = call
        elif call.flops and entry.grad_enabled and not call.in_backward:
            first = next((cached[x] for x in entry.reads if x in cached), None)
            if first and (first.module, first.line) == (call.module, call.line):
                yield Finding.at(
                    call.users_line,
                    "lost_gradient",
                    "This layer first ran without gradients, in the same autocast block. Autocast "
                    "reuses the half copy of its weights from then, so they get no gradient.",
                    "torch.clear_autocast_cache()  # after the pass without gradients",
                    call.module,
                )
                return
