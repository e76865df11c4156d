"""Set Hydra's Optuna sweeper up to optimise the task's primary metric."""

import logging
from collections.abc import Sequence

from amp_zoo.cli.compose import Job
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


def search_overrides(plan: Plan, jobs: Sequence[Job]) -> list[str]:
    """Return the overrides that give a search its direction, and let it outlive failed trials."""
    if len({job.task_class for job in jobs}) > 1:
        raise UserError("A search optimises one metric, so it cannot sweep the task.")
    if any(job.config.mode not in ("train", "evaluate") for job in jobs):
        raise UserError("A search needs a score, which only mode=train and mode=evaluate give.")
    metric, direction = _objective(jobs[0])
    sweeper = plan.first.config.hydra.sweeper
    if "optuna" not in sweeper._target_:
        log.warning("Each job returns its %s. Set the sweeper to %s it.", metric, direction)
        return []

    typed = {override.key_or_group for override in plan.typed}
    given = str(getattr(sweeper.direction, "name", sweeper.direction))
    if given != direction and (given != "minimize" or "hydra.sweeper.direction" in typed):
        log.warning("hydra.sweeper.direction=%s is not used: we %s %s.", given, direction, metric)
    overrides = [f"hydra.sweeper.direction={direction}"]
    if not sweeper.max_failure_rate and "hydra.sweeper.max_failure_rate" not in typed:
        overrides.append("hydra.sweeper.max_failure_rate=1.0")
    return overrides


def _objective(job: Job) -> tuple[str, str]:
    """Return the primary metric and its direction. A task may choose both as it is built."""
    from amp_zoo.runs.checkpoint import Checkpoint  # imports torch

    path = job.config.checkpoint
    task = job.build_task(Checkpoint.load(path) if path else None)
    if task.primary_metric is None:
        raise UserError(f"{type(task).__name__} has no primary_metric for a search to optimise.")
    return task.primary_metric, "maximize" if task.higher_is_better else "minimize"
