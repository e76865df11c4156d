"""Shadow steps: one batch in fp32 and in the run's precision, on the same weights."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.engine.step import Step
from amp_zoo.engine.task import Progress
from amp_zoo.precision.choices import Choices
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.torch_private import intercepted


@dataclasses.dataclass(frozen=True)
class Shadow:
    loss_errors: dict[str, float]  # relative to fp32's value
    gradient_cosine: float  # NaN where the step will be skipped


def measure_shadow(step: Step, batches: Sequence[Any], progress: Progress) -> Shadow:
    """Call it before the real step. Both passes are extra, and leave no trace on that one.

    The half pass takes fp32's side of each near tie, or an R-CNN would sample other regions.
    """
    choices, exact = Choices(kinks=False), copy.copy(step)
    exact.policy = Policy("fp32", step.policy.device)
    wanted, true = _pass(exact, batches, progress, choices.record)
    found, gradients = _pass(step, batches, progress, choices.follower())
    product = sum(float(true[name].dot(gradients[name])) for name in true.keys() & gradients.keys())
    norms = math.prod(math.hypot(*(float(x.norm()) for x in y.values())) for y in (true, gradients))
    return Shadow(
        {name: _error(found.get(name, math.nan), value) for name, value in wanted.items()},
        product / norms if norms else math.nan,
    )


def _pass(
    step: Step, batches: Sequence[Any], progress: Progress, handler: Callable[..., Any]
) -> tuple[dict[str, float], dict[str, Tensor]]:
    step.buffers.save()
    try:
        with intercepted(handler):
            losses = step.backpropagate(batches, progress)
    finally:
        step.buffers.restore()
    gradients = {
        name: parameter.grad.to("cpu", torch.float64).flatten()
        for name, parameter in step.task.named_parameters()
        if parameter.grad is not None
    }
    return {name: float(value) for name, value in losses.items()}, gradients


def _error(found: float, wanted: float) -> float:
    return abs(found - wanted) / abs(wanted) if wanted else abs(found)
