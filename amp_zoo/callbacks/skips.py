"""Log each skipped step, and warn when many are skipped."""

import logging

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.stalling import StepHistory

log = logging.getLogger(__name__)

_STEPS_BETWEEN_WARNINGS = 1000


class SkippedSteps(Callback):
    def __init__(self) -> None:
        self._history = StepHistory()
        self._next_warning = 0

    def on_start(self, run: Run) -> None:
        self._history = StepHistory(applied=run.steps - run.skipped_steps)

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        self._history.add(result.scale, result.finite, result.losses_finite)
        if result.finite:
            return
        terms = result.terms_not_finite
        what = f"the loss terms {terms}" if terms else "gradients"
        log.info("Skipped step %d: %s not finite at scale %g.", progress.step, what, result.scale)
        if run.steps >= self._next_warning and (warning := self._history.skipping_warning()):
            log.warning("%s mode=diagnose says whether half precision is the cause.", warning)
            self._next_warning = run.steps + _STEPS_BETWEEN_WARNINGS
