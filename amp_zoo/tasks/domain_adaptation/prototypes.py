"""Class prototypes in feature space, and the pseudo-labels that they rectify."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.distributed.replicas import from_all_ranks
from amp_zoo.tasks.domain_adaptation.model import Segmentation
from amp_zoo.tasks.domain_adaptation.views import IGNORED

_FEWEST_PIXELS = 10
_FAR = 1e4  # the distance of a class that has no prototype yet


class ClassMeans(nn.Module):
    """Each picture's mean feature by predicted class (N, K, C), and where it counts (N, K)."""

    def forward(self, segmentation: Segmentation) -> tuple[Tensor, Tensor]:
        features, logits = (x.flatten(2) for x in segmentation)
        members = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        counts = members.sum(2, keepdim=True)
        means = (members / counts.clamp(min=1)) @ features.transpose(1, 2)
        return means, counts[..., 0] >= _FEWEST_PIXELS


class Prototypes(nn.Module):
    """`observe` only notes a move. It takes place in `apply_observed`, after an applied step."""

    centres: Tensor  # (K, C)
    initial_centres: Tensor
    is_known: Tensor  # (K,)
    _kept: Tensor  # the noted move: centres ← _kept · centres + _added
    _added: Tensor

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(class_count, width))
        self.register_buffer("initial_centres", torch.zeros(class_count, width))
        self.register_buffer("is_known", torch.zeros(class_count, dtype=torch.bool))
        self.register_buffer("_kept", torch.ones(class_count, 1), persistent=False)
        self.register_buffer("_added", torch.zeros(class_count, width), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Each pixel's distance to each prototype (N, K, h, w), with no N×C×K×h×w in between."""
        products = F.conv2d(features, self.centres[..., None, None])
        lengths = (features * features).sum(1, keepdim=True)
        squares = lengths - 2 * products + (self.centres * self.centres).sum(1)[:, None, None]
        return squares.clamp(min=1e-6).sqrt().where(self.is_known[:, None, None], _FAR)

    def initialise(self, sums: Tensor, counts: Tensor) -> None:
        """From each class's sum of picture means (K, C), and how many pictures showed it (K,)."""
        self.centres.copy_(sums / counts.clamp(min=1)[:, None])
        self.initial_centres.copy_(self.centres)
        self.is_known.copy_(counts > 0)

    def observe(self, means: Tensor, present: Tensor, momentum: float) -> None:
        """Note centre ← momentum · centre + (1 − momentum) · mean, for each picture in turn."""
        for mean, has_class in zip(means, present[..., None], strict=True):
            self._added.copy_(
                self._added.lerp(mean.to(self._added), 1 - momentum).where(has_class, self._added)
            )
            self._kept.copy_((self._kept * momentum).where(has_class, self._kept))

    def apply_observed(self) -> None:
        """The ranks' moves follow each other, as the pictures of one process would."""
        kept, added = torch.ones_like(self._kept), torch.zeros_like(self._added)
        for move in from_all_ranks(torch.cat([self._kept, self._added], dim=1)):
            kept, added = move[:, :1] * kept, move[:, :1] * added + move[:, 1:]
        # A class that appears for the first time has no old centre to keep a share of.
        is_new = (kept < 1) & ~self.is_known[:, None]
        self.centres.copy_((added / (1 - kept)).where(is_new, kept * self.centres + added))
        self.initial_centres.copy_(self.centres.where(is_new, self.initial_centres))
        self.is_known |= is_new[:, 0]
        self._kept.fill_(1)
        self._added.zero_()

    def drift(self) -> float:
        """The mean distance that the prototypes have moved since they were initialised."""
        return (self.centres - self.initial_centres)[self.is_known].norm(dim=1).mean().item()


class Rectifier(nn.Module):
    """Labels (N, h, w) from soft labels, each class weighed by how near its prototype is."""

    def __init__(self, temperature: float, threshold: float) -> None:
        super().__init__()
        self.temperature, self.threshold = temperature, threshold

    def forward(self, soft_labels: Tensor, distances: Tensor | None) -> Tensor:
        scores = soft_labels.log()  # in logs, the product of two small numbers cannot vanish
        if distances is not None:
            scores = scores - distances / self.temperature
        confidence, labels = scores.softmax(1).max(1)
        return labels.where(confidence >= self.threshold, IGNORED)
