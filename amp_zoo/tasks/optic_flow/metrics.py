"""End-point error, Fl-all and photometric error."""

import dataclasses
import statistics
from collections.abc import Sequence

from torch import Tensor

from amp_zoo.tasks.optic_flow.datasets import STEREO
from amp_zoo.tasks.optic_flow.geometry import warp


@dataclasses.dataclass(frozen=True)
class PairScore:
    group: str
    means: dict[str, float]  # over this pair's pixels
    outliers: int = 0
    known_pixels: int = 0


def score_pair(
    first: Tensor, second: Tensor, flow: Tensor, truth: Tensor | None, group: str
) -> PairScore:
    """Frames are (3, H, W) in [0, 1] and flows (2, H, W). `truth` is NaN where it is unknown."""
    means = {
        "photometric_error": (first - warp(second[None], flow[None])[0]).abs().mean().item(),
        "zero_flow_photometric_error": (first - second).abs().mean().item(),
    }
    if truth is None:
        return PairScore(group, means)
    known = ~truth[0].isnan()
    error, length = (flow - truth).norm(dim=0)[known], truth.norm(dim=0)[known]
    correct = (error <= 3) | (error <= 0.05 * length)  # so that NaN is an outlier
    means = {"epe": error.mean().item(), "zero_flow_epe": length.mean().item(), **means}
    return PairScore(group, means, int((~correct).sum()), len(error))


def summarize_pairs(scores: Sequence[PairScore]) -> dict[str, float]:
    """Each group is also scored alone. The stereo pair is scored only so."""
    metrics = _pool([score for score in scores if score.group != STEREO])
    for group in sorted({score.group for score in scores} - {""}):
        pooled = _pool([score for score in scores if score.group == group])
        metrics |= {f"{group}_{name}": value for name, value in pooled.items()}
    return metrics


def _pool(scores: Sequence[PairScore]) -> dict[str, float]:
    """As in KITTI: errors are averaged by image first, and outliers are counted over all pixels."""
    metrics = {name: statistics.fmean(x.means[name] for x in scores) for name in scores[0].means}
    if known_pixels := sum(score.known_pixels for score in scores):
        metrics["fl_all"] = sum(score.outliers for score in scores) / known_pixels
    return metrics
