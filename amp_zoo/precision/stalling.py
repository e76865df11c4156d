"""Tell from a run's skipped steps and its loss scale that training is failing.

A skipped step now and then is how loss scaling is meant to work, and so are those at the start,
while the scale comes down. The engine and the check both judge the rest here.
"""

from collections import deque

from amp_zoo.precision.loss_scale import SCALE_FLOOR

MAX_SKIPS_IN_A_ROW = 32
_USUAL_SCALE = 65536.0
# The scale's first descent may go on until so many steps are applied. The very first can pass at
# any scale: a last layer that starts at zero gives the layers before it no gradient.
_SEARCH = 10
_SINKING = 32  # the factor by which the scale has fallen
_WINDOW, _FEWEST_SKIPS = 100, 4  # steps
_HIGHEST_NORMAL_RATE = 0.1  # a settled scale skips about one step in `growth_interval`
_SUSPECT_STREAKS = (4, 16, MAX_SKIPS_IN_A_ROW)


def why_stalled(scale: float, skips_in_a_row: int, has_no_step_left: bool = False) -> str | None:
    """Return why a run cannot recover from the step that it has just skipped, if it cannot."""
    if scale <= SCALE_FLOOR:
        return f"the loss scale is at its floor ({scale:.2g})"
    if skips_in_a_row >= MAX_SKIPS_IN_A_ROW or has_no_step_left:
        return f"{skips_in_a_row} steps in a row were not finite"
    return None


class StepHistory:
    """Follows one optimiser's steps. `applied` counts those applied before, in a resumed run."""

    def __init__(self, applied: int = 0) -> None:
        self.skips_in_a_row, self._applied = 0, applied
        self._scale = self._highest = self._highest_since_suspicion = 0.0  # of the applied steps
        self._recent: deque[tuple[bool, bool]] = deque(maxlen=_WINDOW)
        self._has_warned = False

    def add(self, scale: float, is_applied: bool, has_finite_loss: bool = True) -> None:
        self._scale, self._applied = scale, self._applied + is_applied
        is_searching = self._applied < _SEARCH
        self.skips_in_a_row = 0 if is_applied else self.skips_in_a_row + 1
        if is_applied:
            usual = min(scale, _USUAL_SCALE)
            self._highest = usual if is_searching else max(self._highest, usual)
            self._highest_since_suspicion = max(self._highest_since_suspicion, usual)
        if is_applied or not (is_searching and has_finite_loss):
            self._recent.append((is_applied, has_finite_loss))

    def why_stalled(self) -> str | None:
        return why_stalled(self._scale, self.skips_in_a_row) if self.skips_in_a_row else None

    def is_suspect(self) -> bool:
        """Return whether the latest skip is one of so many that its cause is worth a diagnosis."""
        has_sunk = self._scale * _SINKING / 2 <= self._highest_since_suspicion
        is_streak = self.skips_in_a_row in _SUSPECT_STREAKS[not self._applied :]
        if not (self.skips_in_a_row and (has_sunk or is_streak)):
            return False
        self._highest_since_suspicion = min(self._highest_since_suspicion, self._scale)
        return True

    def sinking_warning(self) -> str | None:
        """Return a warning, once, if the scale has sunk far below where steps were applied."""
        is_searching = self._applied < _SEARCH and self._scale >= 1
        if self._has_warned or is_searching or self._scale * _SINKING > self._highest:
            return None
        self._has_warned = True
        return (
            f"The loss scale has sunk from {self._highest:g} to {self._scale:g}. Either the "
            "gradients are growing, or some are NaN at any scale. Small gradients now round to 0."
        )

    def skipping_warning(self) -> str | None:
        """Return a warning if many of the latest steps were skipped."""
        skipped = [
            has_finite_loss for is_applied, has_finite_loss in self._recent if not is_applied
        ]
        if len(skipped) < max(_FEWEST_SKIPS, _HIGHEST_NORMAL_RATE * len(self._recent)):
            return None
        cause = "The gradients were not finite"
        if not all(skipped):
            cause = "The loss itself was not finite, which no loss scale mends: look at the data"
        return (
            f"{len(skipped)} of the last {len(self._recent)} steps were skipped, so their batches "
            f"taught nothing. {cause}."
        )
