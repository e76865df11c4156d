"""Judge a port's distance from fp32's loss curve by how far a rounding error moves that curve."""

import math
import statistics
from typing import Any

Curve = dict[int, float]

WINDOWS = 5
TIMES_ROUNDING = 3  # one rounded run is one sample of the spread, and AMP rounds in every step
NEGLIGIBLE = 0.05  # of the loss; `amp_zoo.compare` has the same default margin


def windows(curve: Curve) -> list[list[int]]:
    """Split a curve's steps into a few stretches of equal length."""
    steps, count = sorted(curve), min(WINDOWS, len(curve))
    return [steps[len(steps) * i // count : len(steps) * (i + 1) // count] for i in range(count)]


def mean_over(curve: Curve, steps: list[int]) -> float | None:
    values = [curve[x] for x in steps if x in curve]
    return statistics.fmean(values) if values else None


def judged(fp32: Curve, rounded: Curve, port: Curve, skipped_steps: int) -> dict[str, Any]:
    """Return both distances from fp32, and the verdict on the port's.

    That is "within_rounding", "negligible", "lags" if the skipped steps account for it, or "apart".
    """
    gap, rounding = _distance(fp32, port), _distance(fp32, rounded)
    allowed = TIMES_ROUNDING * (rounding or 0)
    if gap is None:
        verdict = "apart"
    elif gap <= max(allowed, NEGLIGIBLE):
        verdict = "within_rounding" if gap <= allowed else "negligible"
    else:
        late = {step: fp32.get(step - skipped_steps, fp32[min(fp32)]) for step in fp32}
        beyond = _distance(fp32, port, late) or 0
        verdict = "lags" if beyond <= max(allowed, NEGLIGIBLE) else "apart"
    return {"port": gap, "rounding": rounding, "verdict": verdict}


def _distance(fp32: Curve, other: Curve, late: Curve | None = None) -> float | None:
    """Return the root mean square of the gaps between the windows' means, relative to the loss.

    With `late`, a mean anywhere between that curve's and fp32's has no gap.
    """
    squares = []
    for steps in windows(fp32):
        shared = [x for x in steps if x in other]
        if not shared:
            return None
        mean, *ends = (mean_over(x, shared) or 0 for x in (other, fp32, late or fp32))
        squares.append(max(min(ends) - mean, mean - max(ends), 0) ** 2)
    size = statistics.fmean(map(abs, fp32.values())) if fp32 else 0
    return math.sqrt(statistics.fmean(squares)) / size if size else None
