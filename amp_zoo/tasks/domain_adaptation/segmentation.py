"""What the stages ask of a segmentation network, and how its outputs are resized."""

from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.networks.any_size import is_same_size, round_up
from amp_zoo.tasks.domain_adaptation.config import ModelConfig


class Segmentation(NamedTuple):
    """Both maps cover the whole image, each at a resolution of the network's choice."""

    features: Tensor  # (N, C, h, w), the space of the prototypes
    logits: Tensor  # (N, K, h, w)


class SegmentationNetwork(nn.Module):
    """Maps RGB images (N, 3, H, W) in [0, 1] to a `Segmentation`."""

    width: int  # the number of features

    def backbone_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that learn at the base rate. The others are the head's."""
        raise NotImplementedError

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        """Load the weights that `config`'s `key` names, and return their source."""
        raise NotImplementedError

    def restart_from(self, fresh: Self) -> None:
        """Become the new student with which distillation begins."""
        self.load_state_dict(fresh.state_dict())


def resize_map(values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (N, C, h, w) bilinearly to `size`."""
    if is_same_size(values.shape[-2:], size):
        return values
    return F.interpolate(values, size, mode="bilinear")


def stretch_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Enlarge images until both sides are multiples. Padding would end up in a network's maps."""
    return resize_map(images, tuple(round_up(side, multiple) for side in images.shape[-2:]))


def predicted_classes(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize one image's scores (1, K, h, w) to `size`, and return each pixel's best class."""
    return resize_map(scores, size).max(1).indices[0]
