"""Notice that a run cannot progress, and say why."""

import errno
import logging
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.engine import ranks
from amp_zoo.engine.checkpoint import RunState
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.step import Step, StepResult
from amp_zoo.engine.task import Progress, Task
from amp_zoo.engine.workers import OUT_OF_SHARED_MEMORY, SHARED_MEMORY_ADVICE
from amp_zoo.errors import UserError, first_few, first_line

log = logging.getLogger(__name__)

# GradScaler has no floor: left alone it halves the scale to 0, and then the weights turn NaN.
SCALE_FLOOR = 2.0**-14
MAX_SKIPS_IN_A_ROW = 32
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|_ALLOC_FAILED")
_CUDA_ERROR = re.compile("CUDA error|device-side assert")


class Stalled(Exception):
    """The run cannot progress. Its argument is the summary's `failure`."""


def stall_reason(
    task: Task, result: StepResult, skips_in_a_row: int, total_steps: int
) -> str | None:
    """Why the run should stop after this skipped step, or None if it may recover."""
    if result.scale <= SCALE_FLOOR:
        return f"the loss scale is at its floor ({result.scale:.2g})"
    # A short run may end while the scale is still coming down. On any other fault it has failed.
    is_searching = result.scale > 1 and math.isfinite(sum(result.losses.values()))
    if skips_in_a_row >= MAX_SKIPS_IN_A_ROW or (skips_in_a_row == total_steps and not is_searching):
        return f"{skips_in_a_row} steps in a row were not finite"
    return "no step can be finite" if _not_finite(task.named_parameters()) else None


def check_last_weights(task: Task, state: RunState) -> dict[str, Any] | None:
    """No later step would notice that the last update ruined the weights."""
    if weights := _not_finite(task.named_parameters()):
        message = f"After the last step, weights are not finite: {first_few(weights)}."
    elif math.isnan(state.metrics.get(state.primary_metric or "", 0.0)):
        message = f"After the last step, {state.primary_metric} is NaN."
    else:
        return None
    return {"step": state.steps, "message": message, "loss_terms": [], "parameters": weights}


def explain(
    reason: str, step: Step, batches: Sequence[Any], progress: Progress, result: StepResult
) -> dict[str, Any]:
    """Describe the step that was just skipped, for the log and `summary.json`."""
    task = step.task
    weights = _not_finite(task.named_parameters())
    parameters = _bad_gradients(task)
    terms = [name for name, value in result.losses.items() if not math.isfinite(value)]
    if weights:
        cause = f"Weights are not finite: {first_few(weights)}."
    elif terms:
        cause = f"Loss terms are not finite: {first_few(terms)}."
    elif not parameters:
        cause = "The losses and gradients are finite, but the gradient norm overflows fp32."
    else:
        for name in result.losses:  # replay the step, back-propagating one term at a time
            step.backpropagate(batches, progress, only_term=name)
            step.buffers.restore()
            terms += [name] if _bad_gradients(task) else []
        source = f"the gradient of {first_few(terms)}" if terms else "their gradient"
        reach = f"in the parameters {first_few(parameters, 3)}"
        cause = f"The loss terms are finite, but {source} is not, {reach}."
    return {
        "step": progress.step,
        "message": f"Stopped at step {progress.step}: {reason}. {cause}",
        "loss_terms": terms,
        "parameters": weights or parameters,
    }


def _bad_gradients(task: Task) -> list[str]:
    return _not_finite((name, parameter.grad) for name, parameter in task.named_parameters())


def _not_finite(tensors: Iterable[tuple[str, Tensor | None]]) -> list[str]:
    flags = {name: x.isfinite().all() for name, x in tensors if x is not None}
    finite = torch.stack(list(flags.values())).tolist() if flags else []  # one synchronisation
    return [name for name, is_finite in zip(flags, finite, strict=True) if not is_finite]


def is_cuda_error(error: Exception) -> bool:
    """Return whether a kernel has failed, after which the process cannot use its GPU again."""
    return bool(_CUDA_ERROR.search(str(error))) and not _OUT_OF_MEMORY.search(str(error))


def describe_error(error: Exception, step: int, config: RunConfig) -> dict[str, Any]:
    if isinstance(error, UserError):
        return {"step": step, "message": str(error)}
    log.debug("Traceback of the failure:", exc_info=error)
    message = f"Stopped by {type(error).__name__}: {error} (traceback in {ranks.log_name()})."
    if ranks.count() > 1 and ranks.is_first():
        message += " If another rank failed first, its rank<N>.log says why."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        message = f"Out of memory at step {step}. {_memory_advice(config)}"
    elif is_cuda_error(error):
        message = (
            f"Stopped at step {step} by {first_line(error)} (traceback in {ranks.log_name()}). "
            "The usual cause is a label or an index that is out of range. CUDA reports it late: "
            "resume with device=cpu, or under CUDA_LAUNCH_BLOCKING=1, to find the line."
        )
    elif OUT_OF_SHARED_MEMORY.search(str(error)):
        message = SHARED_MEMORY_ADVICE
    elif isinstance(error, OSError) and error.errno in _DISK_FULL:
        message = f"Cannot write to the run folder: {error.strerror}."
    elif config.precision.name == "half" and "Half" in str(error):
        message += (
            " The model makes fp32 tensors that model.half() cannot reach. Use precision=amp."
        )
    return {"step": step, "message": message}


def _memory_advice(config: RunConfig) -> str:
    size, accumulate = config.trainer.batch_size, config.trainer.accumulate
    if size == 1 or config.mode != "train":
        return "Use smaller pictures (data.crop, data.max_side or data.size), or a smaller model."
    smaller = max(divisor for divisor in range(1, size) if size % divisor == 0)
    return (
        f"trainer.batch_size={smaller} trainer.accumulate={accumulate * size // smaller} keeps the "
        "samples in a step, in less memory."
    )
