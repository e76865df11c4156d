"""For tasks to use: optimisers and learning-rate schedules from a config, and an EMA update."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.torch_private import copy_all, lerp_all
from amp_zoo.settings.optimizer import OptimizerConfig, ScheduleConfig

_WARMUP_START = 1e-3
_POLY_POWER = 0.9
_MILESTONE_FACTOR = 0.1


def build_optimizer(parameters: Iterable[Any], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build a fused optimiser for parameters or parameter groups. For Adam, `momentum` is β₁."""
    options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": True}
    if config.name == "sgd":
        return torch.optim.SGD(parameters, momentum=config.momentum, **options)
    adam = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return adam(parameters, betas=(config.momentum, 0.999), **options)


def schedule_factor(config: ScheduleConfig, progress: Progress) -> float:
    """Return the factor on the base learning rate at this point of a stage."""
    warmed = min(1.0, progress.stage_step / config.warmup_steps) if config.warmup_steps else 1.0
    warmup = _WARMUP_START + (1 - _WARMUP_START) * warmed
    decayed = max(0.0, progress.fraction - config.decay_from) / (1 - config.decay_from)
    final = config.final_factor
    match config.name:
        case "constant":
            return warmup
        case "cosine":
            return warmup * (final + (1 - final) * (1 + math.cos(math.pi * decayed)) / 2)
        case "poly":
            return warmup * (final + (1 - final) * (1 - decayed) ** _POLY_POWER)
        case "exponential":
            return warmup * final**decayed
        case "steps":
            passed = sum(progress.fraction >= milestone for milestone in config.milestones)
            return warmup * _MILESTONE_FACTOR**passed


def move_average(average: torch.nn.Module, model: torch.nn.Module, momentum: float) -> None:
    """Update an exponential moving average (EMA) of a model's parameters. Copy its buffers."""
    lerp_all(list(average.parameters()), list(model.parameters()), 1 - momentum)
    copy_all(list(average.buffers()), list(model.buffers()))
