"""Tell chaos from bias, by holding a precision's gap from fp32 against that of `fp32_nudged`.

If a precision does no more than a rounding error at the start would, its run and the control's
are exchangeable in each seed. Both paired differences below then have a mean of zero.
"""

import dataclasses
from collections.abc import Mapping
from statistics import fmean
from typing import Self

from amp_zoo.compare.verdict import interval_of_mean, spell_interval

CONTROL = "fp32_nudged"


@dataclasses.dataclass(frozen=True)
class AgainstControl:
    """The `control` of an entry in `comparison.json`. All is in the units of the metric."""

    seeds: list[int]
    gap: float  # the mean of |the precision's score - fp32's|
    control_gap: float  # likewise for the control
    excess_interval: tuple[float, float]  # 90%, of gap - control_gap
    bias: float  # the precision's score minus the mean of fp32's and the control's
    bias_interval: tuple[float, float]

    @classmethod
    def of(cls, ours: Mapping[int, float], control: Mapping[int, float]) -> Self | None:
        """Pair two sets of differences from fp32 by their seeds. It takes two shared seeds."""
        seeds = [seed for seed in ours if seed in control]
        if len(seeds) < 2:
            return None
        offsets = [ours[seed] - control[seed] / 2 for seed in seeds]
        return cls(
            seeds=seeds,
            gap=fmean(abs(ours[seed]) for seed in seeds),
            control_gap=fmean(abs(control[seed]) for seed in seeds),
            excess_interval=interval_of_mean([abs(ours[x]) - abs(control[x]) for x in seeds]),
            bias=fmean(offsets),
            bias_interval=interval_of_mean(offsets),
        )

    def notes(self) -> list[str]:
        """Say whether the gap is larger than the control's, and whether it leans one way."""
        size = _finding(self.excess_interval, "smaller than", "not shown to exceed", "larger than")
        lean = _finding(self.bias_interval, "a bias downward", "no proof of bias", "a bias upward")
        return [
            f"Its mean gap from fp32, {self.gap:.3g}, is {size} the control's, "
            f"{self.control_gap:.3g} ({len(self.seeds)} seeds; 90% interval of the excess "
            f"{spell_interval(self.excess_interval)}).",
            f"It ends {self.bias:+.3g} from the mean of fp32 and the control, which is {lean} "
            f"({len(self.seeds)} seeds; 90% interval {spell_interval(self.bias_interval)}).",
        ]


def _finding(interval: tuple[float, float], below_zero: str, around: str, above_zero: str) -> str:
    low, high = interval
    return below_zero if high < 0 else above_zero if low > 0 else around
