"""Helpers for ImageNet-trained networks: normalisation, published weights, frozen BatchNorm."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.networks.weights import HUB

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    """Normalises RGB images in [0, 1] with a mean and standard deviation, by default ImageNet's."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = MEAN, std: Sequence[float] = STD) -> None:
        super().__init__()
        self._use(mean, std)

    def _use(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._values = {"mean": list(mean), "std": list(std)}
        for name, values in self._values.items():
            self.register_buffer(name, torch.tensor(values).float().view(3, 1, 1), persistent=False)

    def facts(self) -> dict[str, Any]:
        """Return what a checkpoint must keep of it. ImageNet's goes without saying."""
        is_imagenets = self._values == {"mean": list(MEAN), "std": list(STD)}
        return {} if is_imagenets else {"normalisation": self._values}

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        """Normalise as the checkpoint with these `facts` was trained."""
        self._use(**facts.get("normalisation", {"mean": MEAN, "std": STD}))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def timm_source(architecture: str, tag: str = "a1_in1k") -> str:
    """Return the hub repository of a timm model's weights.

    timm's ResNets and VGGs have torchvision's keys. The tag `tv_in1k` is torchvision's training.
    """
    return f"{HUB}timm/{architecture}.{tag}"


def freeze_statistics(network: nn.Module) -> None:
    """Make BatchNorm use its running statistics, until the next `train()`.

    Unlike torchvision's FrozenBatchNorm2d, this keeps half activations in half.
    """
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
