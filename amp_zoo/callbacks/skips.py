"""Log each skipped step, and warn when many are skipped."""

import logging
from collections import deque

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task import Progress

log = logging.getLogger(__name__)

_WINDOW = 100  # steps
_FEWEST_SKIPS = 4
_HIGHEST_NORMAL_RATE = 0.1  # a settled scale skips about one step in `growth_interval`
_STEPS_BETWEEN_WARNINGS = 1000


class SkippedSteps(Callback):
    def __init__(self) -> None:
        self._recent: deque[StepResult] = deque(maxlen=_WINDOW)
        self._next_warning = 0

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        # At the start, the scale comes down by skipping steps. That is how it is meant to work.
        is_first_search = run.skipped_steps == run.steps and result.losses_finite
        if not is_first_search:
            self._recent.append(result)
        if result.finite:
            return
        terms = result.terms_not_finite
        what = f"the loss terms {terms}" if terms else "gradients"
        log.info("Skipped step %d: %s not finite at scale %g.", progress.step, what, result.scale)
        if run.steps >= self._next_warning:
            self._warn_of_a_high_rate(run)

    def _warn_of_a_high_rate(self, run: Run) -> None:
        skipped = [result for result in self._recent if not result.finite]
        if len(skipped) < max(_FEWEST_SKIPS, _HIGHEST_NORMAL_RATE * len(self._recent)):
            return
        if any(result.terms_not_finite for result in skipped):
            cause = "The loss itself was not finite, which no loss scale mends: look at the data"
        else:
            cause = "The gradients were not finite"
        log.warning(
            "%d of the last %d steps were skipped, so their batches taught nothing. %s. "
            "mode=diagnose says whether half precision is the cause.",
            *(len(skipped), len(self._recent), cause),
        )
        self._next_warning = run.steps + _STEPS_BETWEEN_WARNINGS
