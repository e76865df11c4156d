"""What Hydra's sweeper is told: overrides that it can compose, and for Optuna what to optimise."""

from collections.abc import Sequence

from amp_zoo.cli.arguments import forced
from amp_zoo.cli.compose import Job
from amp_zoo.cli.keys import exists, typed_keys
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError


def sweeper_overrides(plan: Plan, jobs: Sequence[Job]) -> tuple[list[str], list[str]]:
    """Return the overrides for Hydra's sweeper, and the `~key`s that it could not apply.

    Hydra composes each job without its stored run, and before that a master config without the
    swept choices: for `task=a,b` it has the default task. The jobs are checked already, so `++`
    makes it take each key that would not fit those configs.
    """
    compositions = [job.composition for job in jobs]
    overrides = [x for x in plan.first.implied if all(x in each.implied for each in compositions)]
    values = {x.key_or_group for x in plan.first.typed}
    overrides += [
        str(x.input_line) for x in plan.typed if x.key_or_group not in {*values, "hydra.sweep.dir"}
    ]
    master, held_back = plan.first.files.master_keys(overrides), []
    for override in (x for x in plan.typed if x.key_or_group in values - {"output_dir"}):
        has_keys = all(exists(key, master) for key in typed_keys(override))
        fits = override.is_sweep_override() or has_keys != override.is_add()
        if fits and not any(x.stored for x in compositions):
            overrides.append(str(override.input_line))
        elif override.is_delete():
            held_back.append(str(override.input_line))
        else:
            overrides.append(forced(override))
    if plan.is_search:
        overrides += _search_overrides(jobs[0], plan.swept_keys)
    return overrides, held_back


def _search_overrides(job: Job, swept_keys: Sequence[str]) -> list[str]:
    """Return the overrides that give a search its direction, and let it outlive failed trials."""
    from amp_zoo.runs.checkpoint import Checkpoint  # imports torch

    if "task" in swept_keys or job.config.mode not in ("train", "evaluate"):
        raise UserError("A search needs one metric: one task, with mode=train or mode=evaluate.")
    composition, path = job.composition, job.config.checkpoint
    # A task may choose its metric as it is built.
    task = job.build_task(Checkpoint.load(path) if path else None)
    if task.primary_metric is None:
        raise UserError(f"{type(task).__name__} has no primary_metric for a search to optimise.")
    sweeper = composition.config.hydra.sweeper
    if "optuna" not in sweeper._target_:
        return []
    overrides = [f"hydra.sweeper.direction={'maximize' if task.higher_is_better else 'minimize'}"]
    if not (sweeper.max_failure_rate or composition.is_typed("hydra.sweeper.max_failure_rate")):
        overrides.append("hydra.sweeper.max_failure_rate=1.0")
    return overrides
