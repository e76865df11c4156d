"""ProDA's loss terms. Logits are (N, K, h, w), labels and masks (N, h, w).

Each is a mean over the valid pixels, and 0 if there are none.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.domain_adaptation.data.views import IGNORED

_LOG_OF_ZERO = math.log(1e-4)  # what reverse cross-entropy takes for the log of a one-hot's zeros


def _masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Average `values` where `valid`, without a sum over all pixels, which can overflow fp16."""
    return values.where(valid, 0).mean() * valid.numel() / valid.sum().clamp(min=1)


class CrossEntropy(nn.Module):
    """Computes the cross-entropy over the labelled pixels, with optional class weights (K,)."""

    def forward(
        self, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        losses = F.cross_entropy(
            logits, labels, class_weights, ignore_index=IGNORED, reduction="none"
        )
        valid = labels != IGNORED
        if class_weights is None:
            return _masked_mean(losses, valid)
        pixel_weights = class_weights[labels * valid] * valid
        return losses.mean() / pixel_weights.mean().clamp(min=1e-6)


class ReverseCrossEntropy(nn.Module):
    """Computes the cross-entropy with prediction and label swapped.

    With `CrossEntropy` it makes the symmetric cross-entropy. It is bounded, so a wrong pseudo-label
    has a limited effect.
    """

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        valid = labels != IGNORED
        probability = logits.softmax(1).gather(1, (labels * valid)[:, None])[:, 0]
        return -_LOG_OF_ZERO * _masked_mean(1 - probability, valid)


class Regulariser(nn.Module):
    """Computes the mean of −ln p over all classes, which keeps any class from becoming empty."""

    def forward(self, logits: Tensor, valid: Tensor) -> Tensor:
        return _masked_mean(-logits.log_softmax(1).mean(1), valid)


class Divergence(nn.Module):
    """Computes KL(target ‖ softmax(logits)), divided by K as in the reference implementation."""

    def forward(self, logits: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        per_class = torch.xlogy(target, target) - target * logits.log_softmax(1)
        return _masked_mean(per_class.mean(1), valid)


class LeastSquares(nn.Module):
    """Computes the least-squares GAN loss: the scores' squared error from a domain's label."""

    def forward(self, scores: Tensor, domain: int) -> Tensor:
        return (scores - domain).square().mean()


class Terms(nn.Module):
    """Holds the terms as modules, so that the pattern `loss.*` keeps them in fp32."""

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropy = CrossEntropy()
        self.reverse_cross_entropy = ReverseCrossEntropy()
        self.regulariser = Regulariser()
        self.divergence = Divergence()
        self.least_squares = LeastSquares()
