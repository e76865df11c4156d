"""`precision.repair`: diagnose steps during training, and extend the fp32 set by the cure."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from amp_zoo.callbacks.memory import Memory
from amp_zoo.diagnosis.diagnose import diagnose_objective
from amp_zoo.diagnosis.model_subject import Autocast
from amp_zoo.diagnosis.report import Report
from amp_zoo.distributed import ranks
from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step import Step
from amp_zoo.engine.support import replay
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


class Repair(Callback):
    """Diagnoses each stage's first step, a step that stalls, and the step at which a run failed."""

    def __init__(
        self, memory: Memory, check_for_stop: Callable[[], None], had_failed: bool
    ) -> None:
        self._memory, self._check_for_stop, self._had_failed = memory, check_for_stop, had_failed

    def before_step(self, run: Run, batches: Sequence[Any], progress: Progress) -> None:
        if self._had_failed:
            self._had_failed = False
            self._repair(run, batches, progress, "on which the run failed")
        elif progress.stage_step == 0:
            self._repair(run, batches, progress, "the first")

    def on_stall(self, run: Run, batches: Sequence[Any], progress: Progress) -> bool:
        return self._repair(run, batches, progress, "which stalls")

    def _repair(self, run: Run, batches: Sequence[Any], progress: Progress, which: str) -> bool:
        """Add the cures that all ranks find to the fp32 set. Return whether the set has grown."""
        log.info("Diagnosing step %d, %s.", progress.step, which)
        with self._memory.peak_ignored():
            by_rank = ranks.gather(lambda: self._diagnose(run.step, batches, progress))
        policy = run.step.policy
        added: list[str] = []
        findings: list[Any] = []
        for cure, its_findings in by_rank:
            if new := [name for name in cure if name not in policy.keep_fp32 + added]:
                added += new
                findings += its_findings
        if added:
            policy.keep_in_fp32(added)
            record = {"step": progress.step, "keep_fp32": added, "findings": findings}
            run.state.repairs.append(record)
            log.warning("From step %d on, kept in fp32: %s.", progress.step, ", ".join(added))
        return bool(added)

    def _diagnose(
        self, step: Step, batches: Sequence[Any], progress: Progress
    ) -> tuple[list[str], list[Any]]:
        try:
            report = diagnose_step(step, batches, progress, self._check_for_stop)
        except UserError as error:
            log.warning("Step %d cannot be diagnosed: %s", progress.step, error)
            return [], []
        log.info("%s", report)
        return report.keep_fp32, report.to_dict()["findings"]


def diagnose_step(
    step: Step, batches: Sequence[Any], progress: Progress, check_for_stop: Callable[[], None]
) -> Report:
    """Diagnose a step as the engine takes it: all micro-batches and parts, with its seeds."""

    def objective(
        autocast: Autocast,
    ) -> Iterator[tuple[dict[str, Tensor], list[nn.Parameter] | None]]:
        check_for_stop()
        for part in replay.forward(step, batches, progress, autocast):
            yield {name: loss / len(batches) for name, loss in part.terms.items()}, part.parameters

    dtype = step.policy.precision.autocast_dtype
    assert dtype is not None
    report = diagnose_objective(step.task, objective, dtype)
    return dataclasses.replace(report, already_kept=step.policy.extra_fp32)
