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


def judged(fp32: Curve, rounded: Curve, port: Curve, skipping: Curve | None) -> dict[str, Any]:
    """Return the distances between the curves, and the verdict on the port's.

    That is "within_rounding", "negligible", "skipped_steps" if it is as near as either to the fp32
    run that skips the same steps, or else "apart".
    """
    gap, rounding = _distance(fp32, port), _distance(fp32, rounded)
    beyond = _distance(skipping, port) if skipping else None
    allowed = TIMES_ROUNDING * (rounding or 0)
    verdict = "apart"
    if gap is not None and gap <= max(allowed, NEGLIGIBLE):
        verdict = "within_rounding" if gap <= allowed else "negligible"
    elif beyond is not None and beyond <= max(allowed, NEGLIGIBLE):
        verdict = "skipped_steps"
    return {"port": gap, "rounding": rounding, "beyond_skips": beyond, "verdict": verdict}


def _distance(fp32: Curve, other: Curve) -> float | None:
    """Return the root mean square of the gaps between the windows' means, relative to the loss."""
    squares = []
    for steps in windows(fp32):
        if not (shared := [x for x in steps if x in other]):
            return None
        squares.append(statistics.fmean(other[x] - fp32[x] for x in shared) ** 2)
    size = statistics.fmean(map(abs, fp32.values())) if fp32 else 0
    return math.sqrt(statistics.fmean(squares)) / size if size else None
