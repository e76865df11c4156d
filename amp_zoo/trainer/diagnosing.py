"""`mode=diagnose`: diagnose one training step of a task or a stored run.

`diagnosis.json` has `format`, `step` and the attributes of the report. A finding does not change
the exit code.
"""

import logging
from collections.abc import Mapping

from amp_zoo.callbacks.repair import diagnose_step
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.options.freezing import Frozen
from amp_zoo.engine.stages import begin_stage, plan_run, stage_batches
from amp_zoo.engine.step import Step
from amp_zoo.engine.support import hooks
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState

log = logging.getLogger(__name__)


def diagnose_run(infer: Inference, config: RunConfig, folder: RunFolder, state: RunState) -> None:
    """Diagnose a step with the batches that training gives it, and write and log the report."""
    task, policy = infer.task, infer.policy
    plan = plan_run(task, config.trainer, state.ranks)
    progress, stages_to_begin = _choose_step(plan, state, max(x.stop for x in plan.values()))
    for stage in stages_to_begin:
        begin_stage(infer, config.seed, stage)

    count = config.trainer.accumulate * state.ranks
    numbers = range(progress.stage_step * count, (progress.stage_step + 1) * count)
    loader = stage_batches(task, config, progress.stage).load(numbers, workers=0)
    batches = [batch.values for batch in loader]
    optimizers = Optimizers(task, hooks.optimizers_of(task.optimizers(progress.stage)))
    step = Step(task, policy, optimizers, LossScale(policy.device, enabled=False), config.seed)
    task.train()

    log.info("Diagnosing step %d.", progress.step)
    frozen = Frozen(task, config.trainer.freeze)
    with frozen.statistics_held(), frozen.parameters_held(optimizers):
        report = diagnose_step(step, batches, progress, infer.check_for_stop)
    log.info("\n%s", report)  # first, so that a full disk does not take it away
    folder.write_diagnosis({"step": progress.step, **report.to_dict()}, report.table())


def _choose_step(
    plan: Mapping[str, range], state: RunState, total_steps: int
) -> tuple[Progress, list[str]]:
    """Choose the step to diagnose, and return it with the stages that must be begun before it.

    That is the step at which a run failed, a finished run's last step, or a new run's first.
    """
    names, begun = list(plan), plan.get(state.stage or "")
    is_on_plan = begun is not None and begun.start <= state.steps <= begun.stop
    number = min(state.steps, total_steps - 1) if is_on_plan else 0
    stage = next((name for name in names if number in plan[name]), None)
    if stage is None:
        raise UserError("No stage takes a step, so there is none to diagnose.")
    first_to_begin = names.index(state.stage or "") + 1 if is_on_plan else 0
    progress = Progress(number, stage, number - plan[stage].start, len(plan[stage]))
    return progress, names[first_to_begin : names.index(stage) + 1]
