"""Give the early warnings, and notice when all learning has ended."""

import math
import weakref
from typing import Any

import torch.distributed as dist
from torch.amp import GradScaler

from amp_zoo.check.events import Rule, Update, parameters_of, total_norm
from amp_zoo.diagnosis import advice
from amp_zoo.precision.early_warnings import Headroom, SinkingScale

_SKIPS_IN_A_ROW = 40  # that takes the scale from 65536 to 6e-8
_NAN_STEPS_IN_A_ROW = 10


class EarlyWarnings(Rule):
    def __init__(self, *context: Any, period: int) -> None:
        super().__init__(*context)
        self._scales: weakref.WeakKeyDictionary[GradScaler, SinkingScale]
        self._scales = weakref.WeakKeyDictionary()
        self._headroom = Headroom(period, self.names.full_name)
        self._begin_step(0)

    def after_step(self, update: Update) -> None:
        warnings = [self._headroom.warning()]
        if update.scaler is not None:
            scale = self._scales.setdefault(update.scaler, SinkingScale())
            warnings.append(scale.warning(update.scale, not update.is_skipped))
            self.journal.dtypes["loss scale"] = f"{update.scale:g} at the end"
            if update.scale < 1 and not update.is_skipped:
                self.journal.note("low_scale", advice.on_the_loss_scale(update.scale))
        for warning in filter(None, warnings):
            self.journal.warn(warning)
        self._begin_step(self.journal.steps)

    def _begin_step(self, step: int) -> None:
        self.recorder.see_output = self._headroom.see if self._headroom.begin_step(step) else None


class EndOfLearning(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._skips: dict[int, int] = {}  # in a row, by optimiser
        self._nan_steps = 0
        self._was_finite = True

    def before_update(self, update: Update) -> None:
        self._was_finite = update.scaler is not None or update.has_finite_gradients

    def after_step(self, update: Update) -> None:
        journal = self.journal
        skips = self._skips.get(id(update.optimizer), 0) + 1 if update.is_skipped else 0
        self._skips[id(update.optimizer)] = skips
        is_nan = journal.not_finite_step is not None and journal.not_finite_step >= journal.step
        self._nan_steps = self._nan_steps + 1 if is_nan else 0
        # Ranks must agree on when to stop. They share gradients and weights, but not the loss.
        is_alone = not (dist.is_available() and dist.is_initialized())
        is_suspect = not self._was_finite or (is_nan and is_alone) or journal.step < 3
        journal.learning_ended = None
        if is_suspect and not math.isfinite(total_norm(parameters_of(update.optimizer))):
            journal.learning_ended = "the weights are no longer finite"
        elif skips >= _SKIPS_IN_A_ROW:
            journal.learning_ended = f"{skips} steps in a row were skipped"
        elif self._nan_steps >= _NAN_STEPS_IN_A_ROW and is_alone:
            journal.learning_ended = f"the loss was not finite in {self._nan_steps} steps in a row"
