"""The perceptual loss (Johnson et al., 2016): features, their Gram matrices, and pixels."""

import torch
from torch import Tensor, nn

from amp_zoo.tasks.perceptual.config import LossConfig
from amp_zoo.tasks.perceptual.features import FeatureNetwork


class Gram(nn.Module):
    """A Aᵀ / (C H W) for features (N, C, H, W), as (N, C, C)."""

    def forward(self, features: Tensor) -> Tensor:
        flat = features.flatten(2)
        return flat @ flat.transpose(1, 2) / features[0].numel()


class PerceptualLoss(nn.Module):
    """The weighted terms for an output and its target, both (N, 3, H, W) in [0, 1]."""

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config = config
        needs_features = config.feature_weight or config.style_weight
        self.features = FeatureNetwork(config) if needs_features else None
        self.gram = Gram()
        self.distance = nn.L1Loss() if config.distance == "l1" else nn.SmoothL1Loss()

    def forward(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        config, terms = self.config, {}
        if self.features is not None:
            with torch.no_grad():
                wanted = self.features(target)
            found = self.features(output)
            if config.feature_weight:
                terms["feature"] = config.feature_weight * self._summed(found, wanted)
            if config.style_weight:
                grams = ([self.gram(x) for x in features] for features in (found, wanted))
                terms["style"] = config.style_weight * self._summed(*grams)
        if config.pixel_weight:
            terms["pixel"] = config.pixel_weight * self.distance(output, target)
        return terms

    def _summed(self, found: list[Tensor], wanted: list[Tensor]) -> Tensor:
        return torch.stack(list(map(self.distance, found, wanted))).sum()
