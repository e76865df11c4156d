"""Choose the built-in callbacks that a run's config asks for."""

import logging

import torch

from amp_zoo.callbacks.early_warnings import EarlyWarnings
from amp_zoo.callbacks.memory import Memory
from amp_zoo.callbacks.metrics_file import MetricsFile
from amp_zoo.callbacks.nudge import Nudge
from amp_zoo.callbacks.progress import ProgressDisplay
from amp_zoo.callbacks.repair import Repair
from amp_zoo.callbacks.shadow import ShadowSteps
from amp_zoo.callbacks.skips import SkippedSteps
from amp_zoo.callbacks.tensorboard import TensorBoard
from amp_zoo.callbacks.trackers import TRACKERS
from amp_zoo.distributed import ranks
from amp_zoo.engine.callback import Callback
from amp_zoo.engine.inference import Inference
from amp_zoo.runs.config import RunConfig

log = logging.getLogger(__name__)


def standard_callbacks(config: RunConfig, infer: Inference, had_failed: bool) -> list[Callback]:
    """Return the callbacks of a training run. `had_failed` says that it resumes after a failure."""
    policy, period = infer.policy, config.trainer.shadow_every
    has_autocast = policy.precision.autocast_dtype is not None
    memory = Memory(policy.device)
    callbacks: list[Callback] = [memory, SkippedSteps()]
    if policy.precision.nudges_weights:
        callbacks.append(Nudge(config.seed))
    if config.precision.repair and has_autocast:
        callbacks.append(Repair(memory, infer.check_for_stop, had_failed))
    elif config.precision.repair:
        log.info("precision=%s has no autocast, so no fp32 set to repair.", policy.name)
    trackers = [TRACKERS[config.logger.name](config)] if config.logger.name in TRACKERS else []
    callbacks += trackers
    if not ranks.is_main():
        return callbacks

    files = [TensorBoard(config), MetricsFile()]
    callbacks += [*files, ProgressDisplay()]
    if period and has_autocast:
        callbacks.append(ShadowSteps(period, memory, [*files, *trackers]))
    elif period:
        log.info("precision=%s has no autocast, so it takes no shadow steps.", policy.name)
    if policy.precision.half_dtype == torch.float16:
        callbacks.append(EarlyWarnings())  # last, so that it measures no shadow step
    return callbacks
