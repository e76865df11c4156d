"""Give the early warnings, and notice when all learning has ended."""

import math

import torch.distributed as dist

from amp_zoo.check.record import Dtypes, EarlyWarning, Results
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis import advice
from amp_zoo.diagnosis.finding import Note
from amp_zoo.precision.early_warnings import Headroom
from amp_zoo.precision.stalling import StepHistory
from amp_zoo.probe.events import Update, parameters_of, total_norm


class Trends(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._headroom = Headroom(self.loop.period, self.names.__getitem__)
        self._had_finite_gradients = True
        self._begin_step()

    def before_update(self, update: Update) -> None:
        self._had_finite_gradients = update.scaler is not None or update.has_finite_gradients

    def after_step(self, update: Update) -> Results:
        loop, history = (
            self.loop,
            self.context.histories.setdefault(update.optimizer, StepHistory()),
        )
        # Ranks must agree on when to stop. They share gradients and weights, but not the loss.
        is_alone = not (dist.is_available() and dist.is_initialized())
        is_nan = is_alone and loop.not_finite_step == loop.step
        history.add(update.scale, not (update.is_skipped or is_nan), has_finite_loss=not is_nan)
        loop.learning_ended = history.why_stalled()
        is_suspect = not self._had_finite_gradients or is_nan or loop.step < 3
        if is_suspect and not math.isfinite(total_norm(parameters_of(update.optimizer))):
            loop.learning_ended = "the weights are no longer finite"
        yield from map(
            EarlyWarning, filter(None, [self._headroom.warning(), history.sinking_warning()])
        )
        if warning := history.skipping_warning():
            yield Note("skipped_steps", warning)
        if update.scaler is not None:
            yield Dtypes("loss scale", f"{update.scale:g} at the end")
            if update.scale < 1 and not update.is_skipped:
                yield Note("low_scale", advice.on_the_loss_scale(update.scale))
        self._begin_step()

    def _begin_step(self) -> None:
        is_wanted = self._headroom.begin_step(self.loop.steps)
        self.recorder.see_output = self._headroom.see if is_wanted else None
