"""This task's contracts for a user's network, loss terms and transform. See docs/own_parts.md."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import tv_tensors

from amp_zoo.data.images import to_float
from amp_zoo.networks.any_size import pad_to_multiple
from amp_zoo.tasks.own_parts.augment import Augmentation, as_float_image, is_image
from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.own_parts.losses import ExtraLosses
from amp_zoo.tasks.own_parts.network import (
    NETWORK_KEY,
    build_network,
    load_own_weights,
    size_multiple_of,
    trial_size,
)
from amp_zoo.tasks.perceptual.config import PerceptualConfig

log = logging.getLogger(__name__)


class OwnRestorer(nn.Module):
    """Wraps a user's network, so that it takes images (N, 3, H, W) in [0, 1] of any size."""

    def __init__(self, section: Section, weights: str) -> None:
        super().__init__()
        self.net, self._weights = build_network(section), weights
        self._multiple = size_multiple_of(self.net)
        images = dummy_images(2, 3, *trial_size(self._multiple))
        contract = (
            "the network maps RGB images (N, 3, H, W) in [0, 1] to images of the same shape and "
            f"range. H and W are any multiples of {self._multiple}, which its attribute "
            "size_multiple can change."
        )
        output = trial_run(self.net, [images], NETWORK_KEY, contract, lambda x: is_like(x, images))
        self._first_range = float(output.min()), float(output.max())

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        output = self.net(pad_to_multiple(images, self._multiple))[..., :height, :width]
        # In training, a clamp would leave the values outside the range with no gradient.
        return output if self.training else output.clamp(0, 1)

    def load_pretrained(self) -> str:
        """Load `task.model.weights`, if that is a file. Only a new run calls this."""
        if self._first_range[0] < 0 or self._first_range[1] > 1:
            log.warning(
                "%s should return values in [0, 1], and began with %.3g to %.3g. They are trained "
                "as they are, and clamped to be scored or written.",
                *(NETWORK_KEY, *self._first_range),
            )
        return load_own_weights(self.net, self._weights, "task.model.weights")


def is_like(output: Any, images: Tensor) -> bool:
    """Return whether a network's output is a float tensor of its input's shape."""
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return is_float and output.shape == images.shape


def build_extra_losses(config: PerceptualConfig) -> ExtraLosses:
    """Build and try the user's terms, if there are any."""
    losses = ExtraLosses(config.extra_losses, built_in=("feature", "style", "pixel"))
    if losses:
        prediction, target = dummy_images(2, 2, 3, *config.data.crop)
        losses.check([prediction, target], "(prediction, target), each (N, 3, H, W) in [0, 1]")
    return losses


class CropAugmentation:
    """Applies the user's transform to a training crop and its target."""

    def __init__(self, section: Section, crop: Sequence[int]) -> None:
        contract = (
            "it takes (image, target), each (3, H, W) in [0, 1], and returns both in that range or "
            "as uint8, and of one size."
        )
        self._augmentation = Augmentation(section, contract, _are_images_of_one_size)
        self._augmentation.check(*map(tv_tensors.Image, dummy_images(2, 3, *crop)))

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Replace a sample's `pixels` (1 or 2, h, w, 3) by both images' floats (2, h', w', 3)."""
        images = to_float(sample["pixels"].permute(0, 3, 1, 2))
        # Copies, as a transform may work in place, and the two may be one image.
        image, target = (tv_tensors.Image(images[index].clone()) for index in (0, -1))
        outputs = self._augmentation(image, target)
        pixels = torch.stack([as_float_image(x) for x in outputs]).permute(0, 2, 3, 1)
        return sample | {"pixels": pixels}


def _are_images_of_one_size(image: Any, target: Any) -> bool:
    return is_image(image) and is_image(target) and image.shape == target.shape
