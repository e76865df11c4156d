"""Start a run of `--port` from a fixed seed, and note its losses."""

import contextlib
import math
import random
import statistics
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.port.results import Trial
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe.events import Backward, Forward, parameters_of
from amp_zoo.probe.frames import Line

HandIn = Callable[[str, Any], None]  # sends the runner a JSON value under a name

_SIGNIFICANT_BITS = {"fp16": 11, "bf16": 8}


def seed_everything() -> None:
    """Seed the global generators. A script that seeds them itself overrides this."""
    random.seed(0)
    torch.manual_seed(0)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(0)


class LossCurves(Rule):
    """Hands in "losses": for each line that calls backward, in order, its mean loss by step."""

    def __init__(self, context: Context, trial: Trial, hand_in: HandIn) -> None:
        super().__init__(context)
        self._trial, self._hand_in = trial, hand_in
        self._losses: dict[Line, dict[int, list[float]]] = {}
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        context.rules[Landmarks].keeps_dtype = True
        seed_everything()

    def on_optimizer_built(self, optimizer: Optimizer, line: Line) -> None:
        if not self.loop.steps:
            self._round(parameters_of(optimizer))

    def before_forward(self, forward: Forward) -> None:
        """Weights may be loaded after the optimiser is built, or be frozen."""
        if not self.loop.steps and forward.module not in self._models:
            self._models.add(forward.module)
            self._round(forward.module.parameters())

    def before_backward(self, backward: Backward) -> None:
        steps = self._losses.setdefault(backward.line, {})
        if math.isfinite(backward.value):
            steps.setdefault(self.loop.step, []).append(backward.value)

    def on_end(self) -> None:
        end = self.loop.steps or math.inf  # a script is stopped after the next step's backward
        curves = [
            [str(line), [[step, statistics.fmean(x)] for step, x in steps.items() if step < end]]
            for line, steps in self._losses.items()
        ]
        if curves:  # a process that only spawns the ranks has none
            self._hand_in("losses", curves)

    def _round(self, weights: Iterable[Tensor]) -> None:
        """Round weights to half's digits, whatever their range. Doing so twice changes nothing."""
        grid = 2.0 ** _SIGNIFICANT_BITS[self._trial.dtype]
        for weight in weights if self._trial.rounds_weights else ():
            if is_plain(weight) and weight.dtype == torch.float32:
                fraction, exponent = torch.frexp(weight.data)
                weight.data.copy_(torch.ldexp((fraction * grid).round() / grid, exponent))
