"""Two one-sided t-tests on paired differences, read off their 90% interval."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Self

from scipy.special import stdtrit

from amp_zoo.errors import UserError

_ONE_SIDED_LEVEL = 0.95
SEEDS_FOR_A_SPREAD = 3
_MOST_SEEDS = 1000


@dataclasses.dataclass(frozen=True)
class Margin:
    """The smallest difference that matters: in the metric's units, or relative to fp32's score."""

    size: float
    is_relative: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            size = float(text.removesuffix("%"))
        except ValueError:
            size = math.nan
        if not 0 < size < math.inf:
            raise UserError(f"--margin {text}: give a positive number, like 0.02 or 5%.")
        return cls(size / 100, True) if text.endswith("%") else cls(size)

    @classmethod
    def default(cls, metric: str | None) -> Self:
        if metric == "psnr":
            return cls(0.5)
        return cls(0.02) if metric in ("mask_ap", "keypoint_ap", "miou") else cls(0.05, True)

    def at(self, fp32_score: float | None) -> float | None:
        if not self.is_relative:
            return self.size
        return None if fp32_score is None else self.size * abs(fp32_score)


@dataclasses.dataclass(frozen=True)
class Judgement:
    verdict: str
    difference: float | None = None
    interval: tuple[float, float] | None = None
    seeds_needed: int | None = None  # in all; None if decided, or if `_MOST_SEEDS` would not do


def judge(differences: Sequence[float], margin: float, higher_is_better: bool) -> Judgement:
    """Give the verdict from `differences`: for each seed, a precision's score minus fp32's."""
    count, mean = len(differences), statistics.fmean(differences)
    if count < 2:
        return Judgement("inconclusive", mean, seeds_needed=SEEDS_FOR_A_SPREAD)
    low, high = interval_of_mean(differences)
    if -margin < low and high < margin:
        return Judgement("equivalent", mean, (low, high))
    if low > margin or high < -margin:
        return Judgement("better" if (mean > 0) == higher_is_better else "worse", mean, (low, high))
    room, spread = abs(margin - abs(mean)), statistics.stdev(differences)
    enough = (n for n in range(count + 1, _MOST_SEEDS + 1) if _half_width(spread, n) < room)
    return Judgement("inconclusive", mean, (low, high), next(enough, None))


def interval_of_mean(values: Sequence[float]) -> tuple[float, float]:
    """Return the 90% t-interval of the mean of two or more values."""
    mean, half_width = statistics.fmean(values), _half_width(statistics.stdev(values), len(values))
    return mean - half_width, mean + half_width


def spell_interval(interval: tuple[float, float]) -> str:
    return " to ".join(f"{end:+.3g}" for end in interval)


def _half_width(spread: float, count: int) -> float:
    return float(stdtrit(count - 1, _ONE_SIDED_LEVEL)) * spread / math.sqrt(count)
