"""ProDA's loss terms. Logits are (N, K, h, w), labels and masks (N, h, w).

Each is a mean over the pixels that count, and 0 if there are none.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.domain_adaptation.views import IGNORED

_LOG_OF_ZERO = math.log(1e-4)  # what reverse cross-entropy takes for the log of a one-hot's zeros


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return values.where(counts, 0).mean() * counts.numel() / counts.sum().clamp(min=1)


class CrossEntropy(nn.Module):
    def forward(
        self, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        losses = F.cross_entropy(
            logits, labels, class_weights, ignore_index=IGNORED, reduction="none"
        )
        counts = labels != IGNORED
        if class_weights is None:
            return _mean(losses, counts)
        return losses.mean() / (class_weights[labels * counts] * counts).mean().clamp(min=1e-6)


class ReverseCrossEntropy(nn.Module):
    """Bounded, so a wrong pseudo-label cannot pull hard."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        counts = labels != IGNORED
        chance = logits.softmax(1).gather(1, (labels * counts)[:, None])[:, 0]
        return -_LOG_OF_ZERO * _mean(1 - chance, counts)


class Regulariser(nn.Module):
    """−ln p, averaged over all classes, which keeps any from being ruled out."""

    def forward(self, logits: Tensor, valid: Tensor) -> Tensor:
        return _mean(-logits.log_softmax(1).mean(1), valid)


class Divergence(nn.Module):
    """KL(wanted ‖ softmax(logits)), divided by the number of classes as in the reference."""

    def forward(self, logits: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
        return _mean((torch.xlogy(wanted, wanted) - wanted * logits.log_softmax(1)).mean(1), valid)


class LeastSquares(nn.Module):
    def forward(self, scores: Tensor, domain: int) -> Tensor:
        return (scores - domain).square().mean()


class Terms(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cross_entropy = CrossEntropy()
        self.reverse_cross_entropy = ReverseCrossEntropy()
        self.regulariser = Regulariser()
        self.divergence = Divergence()
        self.least_squares = LeastSquares()
