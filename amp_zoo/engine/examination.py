"""What the engine asks of a diagnoser, which is handed to it from above."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from amp_zoo.engine import ranks
from amp_zoo.engine.checkpoint import RunState
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.stages import begin_stage, plan_stages, stage_batches
from amp_zoo.engine.step import Step
from amp_zoo.engine.task import Progress
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


class Diagnosis(Protocol):
    @property
    def keep_fp32(self) -> list[str]: ...
    def to_dict(self) -> dict[str, Any]: ...
    def table(self) -> str: ...


# The last argument raises if the run is to stop.
Diagnoser = Callable[[Step, Sequence[Any], Progress, Callable[[], None]], Diagnosis]


@dataclasses.dataclass(frozen=True)
class Repairer:
    """`precision.repair`: extend the fp32 set by diagnosis, and keep a record in the state."""

    diagnoser: Diagnoser
    infer: Inference
    state: RunState

    def __call__(self, step: Step, batches: Sequence[Any], progress: Progress, why: str) -> bool:
        """Return whether the set has grown."""
        log.info("Diagnosing step %d, %s.", progress.step, why)
        added: list[str] = []
        findings: list[Any] = []
        for cure, found in ranks.gather(lambda: self._diagnose(step, batches, progress)):
            if new := [name for name in cure if name not in step.policy.keep_fp32 + added]:
                added, findings = added + new, findings + found
        if added:
            step.policy.keep_in_fp32(added)
            self.state.repairs.append(
                {"step": progress.step, "keep_fp32": added, "findings": findings}
            )
            log.warning("From step %d on, kept in fp32: %s.", progress.step, ", ".join(added))
        return bool(added)

    def _diagnose(
        self, step: Step, batches: Sequence[Any], progress: Progress
    ) -> tuple[list[str], list[Any]]:
        try:
            diagnosis = self.diagnoser(step, batches, progress, self.infer.check_for_stop)
        except UserError as error:
            log.warning("Step %d cannot be diagnosed: %s", progress.step, error)
            return [], []
        log.info("%s", diagnosis)
        return diagnosis.keep_fp32, diagnosis.to_dict()["findings"]


def diagnose_next_step(
    diagnoser: Diagnoser, infer: Inference, config: RunConfig, state: RunState
) -> tuple[int, Diagnosis]:
    """A failed run's failing step, a finished one's last, or a new one's first; and its number."""
    task, options = infer.task, config.trainer
    plan = plan_stages(task.stages(), options.steps)
    names, begun = list(plan), plan.get(state.stage or "")
    is_on_plan = begun is not None and begun.start <= state.steps <= begun.stop
    number = min(state.steps, options.steps - 1) if is_on_plan else 0
    stage = next((name for name in names if number in plan[name]), None)
    if stage is None:
        raise UserError("No stage takes a step, so there is none to diagnose.")
    first = names.index(state.stage or "") + 1 if is_on_plan else 0
    for name in names[first : names.index(stage) + 1]:
        begin_stage(infer, config.seed, name)

    progress = Progress(number, stage, number - plan[stage].start, len(plan[stage]))
    count = options.accumulate * state.ranks
    start = progress.stage_step * count
    loader = stage_batches(task, config, stage).load(range(start, start + count), 0)
    batches = [batch.values for batch in loader]
    scaler = torch.amp.GradScaler(enabled=False)
    step = Step(task, infer.policy, task.optimizers(stage), scaler, config.seed, None)
    task.train()
    log.info("Diagnosing step %d.", number)
    return number, diagnoser(step, batches, progress, infer.check_for_stop)
