"""Start a run from pretrained weights or a checkpoint, or resume it and record what changed."""

import logging
from collections.abc import Mapping
from typing import Any

from amp_zoo.data.record import DataRecord, Purpose
from amp_zoo.distributed import ranks
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.support.hashing import tensors_sha256
from amp_zoo.engine.task import Task, records_of
from amp_zoo.errors import UserError, first_few
from amp_zoo.runs.checkpoint import Checkpoint, load_weights
from amp_zoo.runs.config import RunConfig, TrainerConfig
from amp_zoo.runs.state import RunState
from amp_zoo.settings.trees import changed_keys

log = logging.getLogger(__name__)


def data_record(config: RunConfig, checkpoint: Checkpoint | None, resumes: bool) -> DataRecord:
    """Return the record through which a task learns of the checkpoint's split."""
    if checkpoint is None:
        return DataRecord()
    purpose: Purpose = "resume" if resumes or config.mode == "diagnose" else "start"
    state = checkpoint.state
    purpose = "evaluate" if config.mode == "evaluate" else purpose
    root = (checkpoint.config.get("data") or {}).get("root")
    is_other_data = not root or (purpose == "start" and root != config.data.get("root"))
    listing = state.data_listing or (None if is_other_data else "")
    return DataRecord(purpose, listing, state.skipped_files)


def start(task: Task, config: RunConfig, checkpoint: Checkpoint | None) -> RunState:
    """Give a new run its first weights: a checkpoint's, or else the task's pretrained ones."""
    if checkpoint is None:
        pretrained = dict(task.load_pretrained())
        if config.mode == "predict":  # a task may load its data to know its primary metric
            return RunState(pretrained=pretrained)
    else:
        uses_average = config.mode != "diagnose"  # that looks at a step as training takes it
        _restore_weights(task, config, checkpoint, uses_average)
        if uses_average and checkpoint.state.ema_total:
            log.info("The weights are the run's moving average (trainer.ema).")
        trained = checkpoint.state
        pretrained = trained.pretrained
        if config.mode != "train":  # the summary then says how far these weights were trained
            return RunState(
                steps=trained.steps,
                skipped_steps=trained.skipped_steps,
                pretrained=pretrained,
                primary_metric=trained.primary_metric,
                stage=trained.stage,
                ranks=trained.ranks,
                repairs=trained.repairs,
            )
    return RunState(
        ranks=ranks.world_size(),
        pretrained=pretrained,
        primary_metric=task.primary_metric,
        initial_weights_sha256=tensors_sha256(task.state_dict()),
    )


def _restore_weights(
    task: Task, config: RunConfig, checkpoint: Checkpoint, uses_average: bool
) -> None:
    changes = changed_keys(checkpoint.config, config.to_dict())
    if config.mode == "train":
        task.restore_facts(checkpoint.facts)
    weights = checkpoint.model if uses_average else checkpoint.model | checkpoint.raw_weights
    load_weights(task, weights, _cannot_take(changes, "task.", "data."))


def resume(task: Task, config: RunConfig, checkpoint: Checkpoint) -> RunState:
    """Load a run's weights and state, and record each key that has changed since it was saved."""
    state = checkpoint.state
    changes = changed_keys(checkpoint.config, config.to_dict())
    if "seed" in changes:
        raise UserError(f"{_cannot_take(changes, 'seed')}: its batches came from the old seed.")
    if config.trainer.epochs is None and config.trainer.steps < state.steps:
        raise UserError(f"trainer.steps={config.trainer.steps}: {state.steps} are already done.")
    records_of(task).broken_files.restore(state.skipped_files)
    if task.primary_metric != state.primary_metric:
        raise UserError(
            f"{_cannot_take(changes, 'data.')}: its metric is {state.primary_metric}, not "
            f"{task.primary_metric}. Use checkpoint= to start a new run from its weights."
        )
    _restore_weights(task, config, checkpoint, uses_average=False)
    for name, requires_grad in state.set_requires_grad.items():  # what `begin_stage` did
        task.get_parameter(name).requires_grad_(requires_grad)
    log.info("Resuming at step %d.", state.steps)
    if state.ranks != ranks.world_size():
        changes["ranks"], state.ranks = (state.ranks, ranks.world_size()), ranks.world_size()
    for key, (old, new) in changes.items():
        log.info("Changed on resume: %s from %s to %s.", key, old, new)
        state.config_changes.append({"step": state.steps, "key": key, "old": old, "new": new})
    if any(key.startswith("data.") for key in changes):
        _forget_scores(state)
    if config.trainer.ema is None and state.ema_total:
        state.ema_total, state.metrics_step = 0.0, None  # the last score was the average's
    return state


def check_plan(state: RunState, plan: Mapping[str, range], options: TrainerConfig) -> None:
    """Refuse to resume if the steps that are done do not fit the new plan of stages."""
    total_steps = max(steps.stop for steps in plan.values())
    if options.epochs is not None and total_steps < state.steps:
        raise UserError(
            f"trainer.epochs={options.epochs:g} is {total_steps} steps: "
            f"{state.steps} are already done."
        )
    steps = plan.get(state.stage or "")
    if state.stage is not None and (steps is None or not steps.start <= state.steps <= steps.stop):
        raise UserError(
            f"The checkpoint is at step {state.steps}, in stage {state.stage}. With the "
            "new trainer.steps, epochs or stages, that step would lie in another stage. "
            "Keep the old values, or start a new run with checkpoint=."
        )
    if state.steps == total_steps and any(x["step"] == total_steps for x in state.config_changes):
        state.metrics_step = None  # the closing metrics must be those of the new config


def record_data_changes(task: Task, state: RunState, sample_counts: Mapping[str, int]) -> None:
    """Record how a resumed run's data has changed. Of a user's own, only the size is known."""
    changes = dict(records_of(task).data.changes)
    for side, count in sample_counts.items():
        before = state.sample_counts.get(side, count)
        if before != count and not records_of(task).data.stored:
            changes[side] = f"{count} samples, and not {before}"
            log.warning("The %s data has changed: it has %s.", side, changes[side])
    for side, change in changes.items():
        key = f"{side} data"
        state.config_changes.append({"step": state.steps, "key": key, "old": None, "new": change})
    if "validation" in changes:
        _forget_scores(state)
        state.metrics_step = None


def _forget_scores(state: RunState) -> None:
    if state.best or state.initial_metrics:
        log.info("The data has changed, so scores from before are not compared with later ones.")
    state.best, state.initial_metrics, state.patience = None, {}, {}


def restore_optimizers(optimizers: Optimizers, config: RunConfig, checkpoint: Checkpoint) -> None:
    """Load the optimisers' state, or say which changed key has made it unusable."""
    if not optimizers.fits(checkpoint.optimizers):
        changes = changed_keys(checkpoint.config, config.to_dict())
        raise UserError(f"{_cannot_take(changes, 'task.')}: it was made by other optimisers.")
    optimizers.load_state_dict(checkpoint.optimizers)


def _cannot_take(changes: Mapping[str, tuple[Any, Any]], *prefixes: str) -> str:
    suspects = [f"{key}={new}" for key, (_, new) in changes.items() if key.startswith(prefixes)]
    return f"The checkpoint cannot take {first_few(suspects) or 'this task'}"
