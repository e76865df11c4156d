"""Time a script's steps with nothing else watching, as the probe slows every op."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from amp_zoo.check.port.curves import HandIn, seed_everything

WARM_UP, TIMED = 10, 30  # steps
_FEWEST_TIMED = 5


def time_steps(run: Callable[[], Any], hand_in: HandIn) -> None:
    """Run a script for some steps, hand in the median as "step_seconds", and end the process."""
    ends: list[float] = []
    first: list[Optimizer] = []

    def finish() -> None:
        seconds = [b - a for a, b in zip(ends[WARM_UP:], ends[WARM_UP + 1 :], strict=False)]
        if len(seconds) >= _FEWEST_TIMED:
            hand_in("step_seconds", statistics.median(seconds))
        os._exit(0)  # an exception would let the script save a last checkpoint

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        first.extend([optimizer] * (not first))
        if optimizer is first[0]:  # optimisers that take turns make one step
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            if len(ends) > WARM_UP + TIMED:
                finish()

    seed_everything()
    register_optimizer_step_post_hook(after_step)
    try:
        run()
    finally:
        finish()
