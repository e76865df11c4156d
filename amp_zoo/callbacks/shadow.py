"""Shadow steps: measure AMP's error by running one batch in fp32 too, on the same weights."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_zoo.callbacks.memory import Memory
from amp_zoo.callbacks.scalars import ScalarLogger
from amp_zoo.diagnosis.choices import Choices
from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step import Step
from amp_zoo.engine.support import replay
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.torch_private import intercepted

log = logging.getLogger(__name__)


class ShadowSteps(Callback):
    """Before every `period`th step, logs how far AMP's losses and gradients are from fp32's.

    Both passes are extra, so the run ends on the weights that it would have without them.
    """

    def __init__(self, period: int, memory: Memory, loggers: Sequence[ScalarLogger]) -> None:
        self._period, self._memory, self._loggers = period, memory, loggers

    def before_step(self, run: Run, batches: Sequence[Any], progress: Progress) -> None:
        if (progress.step + 1) % self._period:
            return
        fp32_step = copy.copy(run.step)
        fp32_step.policy = Policy("fp32", run.step.policy.device)
        # The AMP pass takes fp32's side of each near tie, or an R-CNN would sample other regions.
        choices = Choices(kinks=False)
        with self._memory.peak_ignored():
            fp32 = _run_pass(fp32_step, batches, progress, choices.record)
            amp = _run_pass(run.step, batches, progress, choices.follower())

        cosine = _cosine(amp.gradients, fp32.gradients)
        errors = {
            name: _relative_error(amp.losses.get(name, math.nan), value)
            for name, value in fp32.losses.items()
        }
        scalars = {f"shadow/loss_error/{name}": error for name, error in errors.items()}
        for logger in self._loggers:
            logger.write_scalars({"shadow/gradient_cosine": cosine, **scalars}, progress.step + 1)
        log.info(
            "Shadow of step %d: gradient cosine %.4f; relative error of %s.",
            *(progress.step, cosine, ", ".join(f"{k} {x:.2g}" for k, x in errors.items())),
        )


class _Pass(NamedTuple):
    losses: dict[str, float]
    gradients: dict[str, Tensor]  # by parameter: flat, in float64, on the CPU


def _run_pass(
    step: Step, batches: Sequence[Any], progress: Progress, op_handler: Callable[..., Any]
) -> _Pass:
    step.buffers.save()
    try:
        with intercepted(op_handler):
            losses = replay.backward(step, batches, progress)
    finally:
        step.buffers.restore()
    gradients = {
        name: parameter.grad.to_dense().to("cpu", torch.float64).flatten()
        for name, parameter in step.task.named_parameters()
        if parameter.grad is not None
    }
    return _Pass({name: float(value) for name, value in losses.items()}, gradients)


def _cosine(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Return the cosine similarity of two whole gradients. It is NaN if one is not finite."""
    dot = sum(float(first[name].dot(second[name])) for name in first.keys() & second.keys())
    first_norm = math.hypot(*(float(x.norm()) for x in first.values()))
    second_norm = math.hypot(*(float(x.norm()) for x in second.values()))
    return dot / (first_norm * second_norm) if first_norm and second_norm else math.nan


def _relative_error(value: float, reference: float) -> float:
    return abs(value - reference) / abs(reference) if reference else abs(value)
