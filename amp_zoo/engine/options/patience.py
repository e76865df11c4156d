"""`trainer.patience`: end a run whose primary metric has stopped improving."""

import logging
import math
from collections.abc import Mapping

from amp_zoo.engine.task import Task
from amp_zoo.errors import UserError
from amp_zoo.runs.state import RunState

log = logging.getLogger(__name__)


class Patience:
    """Counts the periodic evaluations since the best one. The count is part of the run's state.

    Only the last trained stage counts: a plateau in a warm-up says nothing of the stages after it.
    """

    def __init__(
        self,
        task: Task,
        limit: int | None,
        period: int,
        plan: Mapping[str, range],
        state: RunState,
        has_validation: bool,
    ) -> None:
        self._task, self._state = task, state
        self._limit, self._period = limit, period
        self._steps = max(plan.values(), key=lambda x: (x.stop, len(x)))  # the last trained stage
        if self._limit is None:
            return
        if not (task.primary_metric and has_validation):
            raise UserError("trainer.patience needs validation data and a task's primary_metric.")
        if not self._period:
            raise UserError("trainer.patience counts evaluations: set trainer.eval_every above 0.")
        if self._limit * self._period >= len(self._steps):
            log.warning(
                "trainer.patience=%d cannot stop this run: it counts evaluations, which are %d "
                "steps apart, within %d steps. Lower trainer.eval_every.",
                *(self._limit, self._period, len(self._steps)),
            )

    def record(self, value: float) -> None:
        """Count an evaluation that gave the primary metric this value."""
        step, last = self._state.steps, self._state.patience
        # The score at a later stage's first step is still that of the stage before.
        is_in_stage = step > self._steps.start or step == self._steps.start == 0
        if not self._limit or not is_in_stage or step % self._period or last.get("step") == step:
            return
        self._state.batches_sha256_at[str(step)] = self._state.batches_sha256
        score = value if self._task.higher_is_better else -value
        best = last.get("best", -math.inf)
        if math.isfinite(score) and score > best:
            self._state.patience = {"step": step, "best": score, "waited": 0}
        else:
            self._state.patience = {"step": step, "best": best, "waited": last.get("waited", 0) + 1}
        self.stop_if_spent()

    def stop_if_spent(self) -> None:
        waited = self._state.patience.get("waited", 0)
        if self._limit and waited >= self._limit and self._state.steps < self._steps.stop:
            self._state.stopped_early = (
                f"{self._task.primary_metric} has not improved in {waited} evaluations "
                f"(trainer.patience={self._limit})"
            )
