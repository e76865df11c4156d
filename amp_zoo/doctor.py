"""Joins the engine and the diagnoser, neither of which imports the other."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from amp_zoo.diagnosis.diagnose import diagnose_objective
from amp_zoo.diagnosis.report import Report
from amp_zoo.diagnosis.subject import Autocast
from amp_zoo.engine.step import Step
from amp_zoo.engine.task import Progress


def diagnose_step(
    step: Step, batches: Sequence[Any], progress: Progress, check_for_stop: Callable[[], None]
) -> Report:
    """Diagnose a step as the engine would take it: all micro-batches, in parts, with its draws."""

    def objective(
        autocast: Autocast,
    ) -> Iterator[tuple[dict[str, Tensor], list[nn.Parameter] | None]]:
        check_for_stop()
        for losses, parameters, _ in step.parts(batches, progress, autocast):
            yield {name: loss / len(batches) for name, loss in losses.items()}, parameters

    dtype = step.policy.precision.autocast_dtype
    assert dtype is not None
    report = diagnose_objective(step.task, objective, dtype)
    return dataclasses.replace(report, already_kept=step.policy.extra_fp32)
