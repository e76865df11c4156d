"""Prototypical pseudo-label denoising: class prototypes, and the labels that they rectify.

A prototype is the centroid of a class's features in the target domain.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.distributed.replicas import from_all_ranks
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED
from amp_zoo.tasks.domain_adaptation.segmentation import Segmentation, resize_map

_FEWEST_PIXELS = 10
_FAR = 1e4  # the distance of a class that has no prototype yet


class ClassMeans(nn.Module):
    """Computes each image's mean feature for each predicted class, (N, K, C).

    It also returns whether the class has enough pixels in the image to count, bool (N, K).
    """

    def forward(self, segmentation: Segmentation) -> tuple[Tensor, Tensor]:
        logits = resize_map(segmentation.logits, segmentation.features.shape[-2:]).flatten(2)
        features = segmentation.features.flatten(2)
        members = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        counts = members.sum(2, keepdim=True)
        means = (members / counts.clamp(min=1)) @ features.transpose(1, 2)
        return means, counts[..., 0] >= _FEWEST_PIXELS


class Prototypes(nn.Module):
    """Keeps each class's prototype as a moving average, and measures distances to them.

    An update has two halves, so that a skipped step moves nothing. `observe` records it during the
    step, and `apply_observed` applies it once the optimiser has stepped.
    """

    centres: Tensor  # (K, C)
    initial_centres: Tensor
    is_known: Tensor  # (K,)
    _kept: Tensor  # the pending update: centres ← _kept · centres + _added
    _added: Tensor

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(class_count, width))
        self.register_buffer("initial_centres", torch.zeros(class_count, width))
        self.register_buffer("is_known", torch.zeros(class_count, dtype=torch.bool))
        self.register_buffer("_kept", torch.ones(class_count, 1), persistent=False)
        self.register_buffer("_added", torch.zeros(class_count, width), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the Euclidean distance of each feature to each prototype, (N, K, h, w).

        It expands |f − η|² to |f|² − 2 f·η + |η|², to avoid a tensor of N×C×K×h×w. Those terms
        cancel, so this module must run in fp32.
        """
        dot_products = F.conv2d(features, self.centres[..., None, None])
        squared_norms = (features * features).sum(1, keepdim=True)
        squared_distances = (
            squared_norms - 2 * dot_products + (self.centres * self.centres).sum(1)[:, None, None]
        )
        return squared_distances.clamp(min=1e-6).sqrt().where(self.is_known[:, None, None], _FAR)

    def initialise(self, sums: Tensor, counts: Tensor) -> None:
        """Set the prototypes from each class's sum of image means (K, C) and their count (K,)."""
        self.centres.copy_(sums / counts.clamp(min=1)[:, None])
        self.initial_centres.copy_(self.centres)
        self.is_known.copy_(counts > 0)

    def observe(self, means: Tensor, present: Tensor, momentum: float) -> None:
        """Record centre ← momentum · centre + (1 − momentum) · mean, for each image in turn."""
        for mean, has_class in zip(means, present[..., None], strict=True):
            self._added.copy_(
                self._added.lerp(mean.to(self._added), 1 - momentum).where(has_class, self._added)
            )
            self._kept.copy_((self._kept * momentum).where(has_class, self._kept))

    def apply_observed(self) -> None:
        """Apply the recorded updates, rank after rank, as if one process had seen all images."""
        kept, added = torch.ones_like(self._kept), torch.zeros_like(self._added)
        for update in from_all_ranks(torch.cat([self._kept, self._added], dim=1)):
            kept, added = update[:, :1] * kept, update[:, :1] * added + update[:, 1:]
        # A class that appears for the first time has no old centre to keep a fraction of.
        is_new = (kept < 1) & ~self.is_known[:, None]
        self.centres.copy_((added / (1 - kept)).where(is_new, kept * self.centres + added))
        self.initial_centres.copy_(self.centres.where(is_new, self.initial_centres))
        self.is_known |= is_new[:, 0]
        self._kept.fill_(1)
        self._added.zero_()

    def drift(self) -> float:
        """Return the mean distance that the prototypes have moved since they were initialised."""
        return (self.centres - self.initial_centres)[self.is_known].norm(dim=1).mean().item()


class Rectifier(nn.Module):
    """Turns soft labels (N, K, h, w) into denoised hard pseudo-labels (N, h, w).

    Each class's probability is weighted by softmax(−distance / temperature), so classes with a near
    prototype gain. A pixel whose best class then has a probability below `threshold` is `IGNORED`.
    """

    def __init__(self, temperature: float, threshold: float) -> None:
        super().__init__()
        self.temperature, self.threshold = temperature, threshold

    def forward(self, soft_labels: Tensor, distances: Tensor | None) -> Tensor:
        scores = soft_labels.log()  # in log space, multiplying small probabilities cannot underflow
        if distances is not None:
            scores = scores - distances / self.temperature
        confidence, labels = scores.softmax(1).max(1)
        return labels.where(confidence >= self.threshold, IGNORED)
