"""Notice that a run cannot go on, and explain why, for the log and the summary's `failure`."""

import logging
import math
import re
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.engine.step import Step
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.support import replay
from amp_zoo.engine.support.workers import OUT_OF_SHARED_MEMORY, SHARED_MEMORY_ADVICE
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError, first_few, first_line
from amp_zoo.precision.stalling import why_stalled
from amp_zoo.precision.tensors import stored_values
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.state import RunState
from amp_zoo.runs.storage import DISK_FULL, DiskFull
from amp_zoo.runs.terminal import say

log = logging.getLogger(__name__)

AT_THE_END = "After the last step"  # begins the message of a failure that leaves no step to resume
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|_ALLOC_FAILED")
_FROM_CUDA = re.compile("cuda|cudnn|cublas|device-side", re.IGNORECASE)


class Stalled(RuntimeError):
    """The run has stopped learning, because of losses, gradients or weights that are not finite."""

    def __init__(self, message: str, loss_terms: list[str], parameters: list[str]) -> None:
        super().__init__(message)
        self.loss_terms, self.parameters = loss_terms, parameters


def stall_reason(
    task: Task, result: StepResult, skips_in_a_row: int, total_steps: int
) -> str | None:
    """Return why the run should stop after this skipped step, or None if it may recover."""
    # A short run may end while the scale is still coming down. On any other fault it has failed.
    is_searching = result.scale > 1 and result.losses_finite
    has_no_step_left = skips_in_a_row == total_steps and not is_searching
    if reason := why_stalled(result.scale, skips_in_a_row, has_no_step_left):
        return reason
    return "no step can be finite" if _not_finite(task.named_parameters()) else None


def check_last_weights(task: Task, state: RunState) -> None:
    """Raise `Stalled` if the last update ruined the weights, which no later step would notice."""
    if weights := _not_finite(task.named_parameters()):
        message = f"{AT_THE_END}, weights are not finite: {first_few(weights)}."
        raise Stalled(message, [], weights)
    if math.isnan(state.metrics.get(state.primary_metric or "", 0.0)):
        raise Stalled(f"{AT_THE_END}, {state.primary_metric} is NaN.", [], [])


def explain_stall(
    reason: str, step: Step, batches: Sequence[Any], progress: Progress, result: StepResult
) -> Stalled:
    """Find the weights, loss terms or gradients that made the step be skipped."""
    task = step.task
    weights = _not_finite(task.named_parameters())
    parameters = _bad_gradients(task)
    terms = result.terms_not_finite
    if weights:
        cause = f"Weights are not finite: {first_few(weights)}."
    elif terms:
        cause = f"Loss terms are not finite: {first_few(terms)}."
    elif not parameters:
        cause = "The losses and gradients are finite, but the gradient norm overflows fp32."
    else:
        for name in result.losses:
            replay.backward(step, batches, progress, only_term=name)
            step.buffers.restore()
            terms += [name] if _bad_gradients(task) else []
        source = f"the gradient of {first_few(terms)}" if terms else "their gradient"
        reach = f"in the parameters {first_few(parameters, 3)}"
        cause = f"The loss terms are finite, but {source} is not, {reach}."
    message = f"Stopped at step {progress.step}: {reason}. {cause}"
    return Stalled(message, terms, weights or parameters)


def _bad_gradients(task: Task) -> list[str]:
    return _not_finite((name, parameter.grad) for name, parameter in task.named_parameters())


def _not_finite(tensors: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    """Return the names of the tensors that hold an inf or a NaN."""
    flags = {name: stored_values(x).isfinite().all() for name, x in tensors if x is not None}
    finite = torch.stack(list(flags.values())).tolist() if flags else []  # one wait for the device
    return [name for name, is_finite in zip(flags, finite, strict=True) if not is_finite]


def is_cuda_error(error: Exception) -> bool:
    """Return whether a kernel has failed, after which the process cannot use its GPU again."""
    if not (_FROM_CUDA.search(str(error)) and torch.cuda.is_initialized()):
        return False
    # The message does not tell: after an assert, the next cuDNN call is often the first to fail.
    try:
        torch.zeros((), device="cuda").item()
    except RuntimeError as second_error:
        return not _OUT_OF_MEMORY.search(str(second_error))
    return False


def describe_error(error: Exception, step: int, config: RunConfig) -> dict[str, Any]:
    """Return the summary's `failure` for an error. Print its traceback if its cause is unknown."""
    if isinstance(error, Stalled):
        at_fault = {"loss_terms": error.loss_terms, "parameters": error.parameters}
        return {"step": step, "message": str(error), **at_fault}
    if isinstance(error, UserError | DiskFull):
        return {"step": step, "message": str(error)}
    log.debug("Traceback of the failure:", exc_info=error)
    if advice := _advice(error, step, config):
        return {"step": step, "message": advice}
    say("".join(traceback.format_exception(error)).rstrip(), is_problem=True)
    message = _stopped_by(error)
    if ranks.world_size() > 1 and ranks.is_main():
        message += " If another rank failed first, its rank<N>.log says why."
    return {"step": step, "message": message}


def _stopped_by(error: Exception) -> str:
    return f"Stopped by {type(error).__name__}: {error} (traceback in {ranks.log_name()})."


def _advice(error: Exception, step: int, config: RunConfig) -> str | None:
    """Return the cause and the cure of an error whose traceback would not help."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return f"Out of memory at step {step}. {_memory_advice(config)}"
    if is_cuda_error(error):
        return (
            f"Stopped at step {step} by {first_line(error)} (traceback in {ranks.log_name()}). "
            "The usual cause is a label or an index that is out of range. CUDA reports it late: "
            "resume with device=cpu, or under CUDA_LAUNCH_BLOCKING=1, to find the line."
        )
    if OUT_OF_SHARED_MEMORY.search(str(error)):
        return SHARED_MEMORY_ADVICE
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"Cannot write to the run folder: {error.strerror}."
    if config.precision.name == "half" and "Half" in str(error):
        cause = "The model makes fp32 tensors that model.half() cannot reach. Use precision=amp."
        return f"{_stopped_by(error)} {cause}"
    return None


def _memory_advice(config: RunConfig) -> str:
    size, accumulate = config.trainer.batch_size, config.trainer.accumulate
    if size == 1 or config.mode != "train":
        return "Use smaller images (data.crop, data.max_side or data.size), or a smaller model."
    smaller = max(divisor for divisor in range(1, size) if size % divisor == 0)
    return (
        f"trainer.batch_size={smaller} trainer.accumulate={accumulate * size // smaller} keeps the "
        "samples in a step, in less memory."
    )
