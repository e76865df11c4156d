"""The perceptual loss (Johnson et al., 2016): features, their Gram matrices, and pixels."""

import torch
from torch import Tensor, nn

from amp_zoo.tasks.perceptual.config import LossConfig
from amp_zoo.tasks.perceptual.features import FeatureNetwork


class Gram(nn.Module):
    """Computes the Gram matrices A Aᵀ / (C H W) of features (N, C, H, W), as (N, C, C).

    It is a module so that `keep_fp32` can name it: its sums over all pixels overflow fp16.
    """

    def forward(self, features: Tensor) -> Tensor:
        flat = features.flatten(2)
        return flat @ flat.transpose(1, 2) / features[0].numel()


class PerceptualLoss(nn.Module):
    """Computes the weighted terms for a prediction and its target, (N, 3, H, W) in [0, 1]."""

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config = config
        needs_features = config.feature_weight or config.style_weight
        self.features = FeatureNetwork(config) if needs_features else None
        self.gram = Gram()
        self.distance = nn.L1Loss() if config.distance == "l1" else nn.SmoothL1Loss()

    def forward(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        config, terms = self.config, {}
        if self.features is not None:
            with torch.no_grad():
                target_features = self.features(target)
            predicted_features = self.features(prediction)
            if config.feature_weight:
                distance = self._summed(predicted_features, target_features)
                terms["feature"] = config.feature_weight * distance
            if config.style_weight:
                predicted_grams = [self.gram(x) for x in predicted_features]
                target_grams = [self.gram(x) for x in target_features]
                terms["style"] = config.style_weight * self._summed(predicted_grams, target_grams)
        if config.pixel_weight:
            terms["pixel"] = config.pixel_weight * self.distance(prediction, target)
        return terms

    def _summed(self, predictions: list[Tensor], targets: list[Tensor]) -> Tensor:
        """Return the sum of each layer's distance."""
        return torch.stack(list(map(self.distance, predictions, targets))).sum()
