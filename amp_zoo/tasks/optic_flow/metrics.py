"""Score a predicted flow: end-point error (EPE), KITTI's Fl-all, and photometric error.

Fl-all is the fraction of pixels that are off by over 3 px and 5%. The `zero_flow_` scores are those
of predicting no motion.
"""

import dataclasses
import statistics
from collections.abc import Sequence

from torch import Tensor

from amp_zoo.tasks.optic_flow.data.datasets import STEREO
from amp_zoo.tasks.optic_flow.geometry import warp


@dataclasses.dataclass(frozen=True)
class PairScore:
    """The scores of one pair of frames, as scalar tensors, so the host need not wait for them."""

    group: str
    means: dict[str, Tensor]  # over this pair's pixels
    outliers: Tensor | int = 0
    known_pixels: Tensor | int = 0


def score_pair(
    first: Tensor, second: Tensor, flow: Tensor, target: Tensor | None, group: str
) -> PairScore:
    """Score the predicted `flow` (2, H, W) between two frames (3, H, W) in [0, 1].

    `target` is the true flow, with NaN where it is unknown. Without it, only the photometric errors
    are computed.
    """
    means = {
        "photometric_error": (first - warp(second[None], flow[None])[0]).abs().mean(),
        "zero_flow_photometric_error": (first - second).abs().mean(),
    }
    if target is None:
        return PairScore(group, means)
    known = ~target[0].isnan()
    error = (flow - target).square().sum(0).sqrt().where(known, 0)
    length = target.square().sum(0).sqrt().where(known, 0)
    correct = (error <= 3) | (error <= 0.05 * length)  # so that NaN is an outlier
    count = known.sum()
    means = {"epe": error.sum() / count, "zero_flow_epe": length.sum() / count, **means}
    return PairScore(group, means, (~correct).sum(), count)


def summarize_pairs(scores: Sequence[PairScore]) -> dict[str, float]:
    """Return the metrics of all pairs and of each group. The stereo pair is only in its group."""
    metrics = _pool([score for score in scores if score.group != STEREO])
    for group in sorted({score.group for score in scores} - {""}):
        pooled = _pool([score for score in scores if score.group == group])
        metrics |= {f"{group}_{name}": value for name, value in pooled.items()}
    return metrics


def _pool(scores: Sequence[PairScore]) -> dict[str, float]:
    """Combine scores as KITTI does: errors by image first, and outliers over all pixels."""
    metrics = {
        name: statistics.fmean(float(score.means[name]) for score in scores)
        for name in scores[0].means
    }
    if known_pixels := sum(int(score.known_pixels) for score in scores):
        metrics["fl_all"] = sum(int(score.outliers) for score in scores) / known_pixels
    return metrics
