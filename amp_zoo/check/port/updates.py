"""Note which steps a port skips, and let an fp32 run skip the same ones.

The steps in which a scaler searches for its scale move a short run far more than rounding does.
"""

from typing import Any

from amp_zoo.check.port.curves import HandIn
from amp_zoo.check.port.results import Trial
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.probe.events import Update, parameters_of


class Updates(Rule):
    """Hands in "updates", as `Trial` takes them. The rates are there as a schedule may wait."""

    def __init__(self, context: Context, trial: Trial, hand_in: HandIn) -> None:
        super().__init__(context)
        self._given, self._hand_in = trial.updates, hand_in
        self._seen: list[list[float] | None] = []
        self._gradients: list[tuple[Any, Any]] = []  # the weights' own, during a skipped step
        self._rates: list[tuple[dict[str, Any], Any]] = []  # likewise, those of the groups

    def before_update(self, update: Update) -> None:
        if len(self._seen) >= len(self._given):
            return
        if (rates := self._given[len(self._seen)]) is None:
            self._gradients = [(x, x.grad) for x in parameters_of(update.optimizer)]
            for weight, _ in self._gradients:
                weight.grad = None  # an optimiser leaves such a weight alone
        for group, rate in zip(update.optimizer.param_groups, rates or (), strict=False):
            if isinstance(group.get("lr"), float):
                self._rates.append((group, group["lr"]))
                group["lr"] = rate

    def after_step(self, update: Update) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for group, rate in self._rates:
            group["lr"] = rate
        self._gradients, self._rates = [], []
        rates = [float(x.get("lr") or 0) for x in update.optimizer.param_groups]
        self._seen.append(None if update.is_skipped else rates)

    def on_end(self) -> None:
        if self._seen:
            self._hand_in("updates", self._seen)
