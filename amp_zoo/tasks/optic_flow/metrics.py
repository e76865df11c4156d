"""End-point error, Fl-all and photometric error."""

import dataclasses
import statistics
from collections.abc import Sequence

from torch import Tensor

from amp_zoo.tasks.optic_flow.datasets import STEREO
from amp_zoo.tasks.optic_flow.geometry import warp


@dataclasses.dataclass(frozen=True)
class PairScore:
    """Its numbers are scalar tensors, so that scoring on a device never makes the host wait."""

    group: str
    means: dict[str, Tensor]  # over this pair's pixels
    outliers: Tensor | int = 0
    known_pixels: Tensor | int = 0


def score_pair(
    first: Tensor, second: Tensor, flow: Tensor, truth: Tensor | None, group: str
) -> PairScore:
    """Frames are (3, H, W) in [0, 1] and flows (2, H, W). `truth` is NaN where it is unknown."""
    means = {
        "photometric_error": (first - warp(second[None], flow[None])[0]).abs().mean(),
        "zero_flow_photometric_error": (first - second).abs().mean(),
    }
    if truth is None:
        return PairScore(group, means)
    known = ~truth[0].isnan()
    error, length = (x.square().sum(0).sqrt().where(known, 0) for x in (flow - truth, truth))
    correct = (error <= 3) | (error <= 0.05 * length)  # so that NaN is an outlier
    count = known.sum()
    means = {"epe": error.sum() / count, "zero_flow_epe": length.sum() / count, **means}
    return PairScore(group, means, (~correct).sum(), count)


def summarize_pairs(scores: Sequence[PairScore]) -> dict[str, float]:
    """Each group is also scored alone. The stereo pair is scored only so."""
    metrics = _pool([score for score in scores if score.group != STEREO])
    for group in sorted({score.group for score in scores} - {""}):
        pooled = _pool([score for score in scores if score.group == group])
        metrics |= {f"{group}_{name}": value for name, value in pooled.items()}
    return metrics


def _pool(scores: Sequence[PairScore]) -> dict[str, float]:
    """As in KITTI: errors are averaged by image first, and outliers are counted over all pixels."""
    metrics = {
        name: statistics.fmean(float(score.means[name]) for score in scores)
        for name in scores[0].means
    }
    if known_pixels := sum(int(score.known_pixels) for score in scores):
        metrics["fl_all"] = sum(int(score.outliers) for score in scores) / known_pixels
    return metrics
