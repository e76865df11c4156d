"""Repeat a step's forward and backward passes without updating anything.

Shadow steps, the diagnoser, the compiler's warm-up and the search for a bad loss term all do this.
They get the batches and random numbers of the real step. The caller restores the buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from amp_zoo.engine.step import Step
from amp_zoo.engine.step_result import LossMeans
from amp_zoo.engine.support.hooks import LossPart, loss_parts
from amp_zoo.engine.task_types import Progress


def forward(
    step: Step,
    batches: Sequence[Any],
    progress: Progress,
    autocast: Callable[[], AbstractContextManager[Any]],
) -> Iterator[LossPart]:
    """Compute each part of each micro-batch under `autocast`, and yield it outside that block."""
    for index in range(len(batches)):
        parts = loss_parts(step.task, step.micro_batch(batches, index, progress), progress)
        while True:
            with autocast():
                part = next(parts, None)
            if part is None:
                break
            yield part


def backward(
    step: Step, batches: Sequence[Any], progress: Progress, only_term: str | None = None
) -> dict[str, Tensor]:
    """Leave the scaled gradients of all loss terms, or of one, in `.grad`. Return the terms."""
    step.clear_gradients()
    losses = LossMeans(len(batches))
    for part in forward(step, batches, progress, step.policy.autocast):
        losses.add(part.terms)
        loss = part.total(only_term) / len(batches)
        if loss.requires_grad and part.parameters != []:
            step.loss_scale.scale(loss).backward(inputs=part.parameters)
    return losses.by_name
