"""`task.augment`: apply a user's transform to whole images, before their views are cut.

Pseudo-labels are made later, on the device and from the image as it was, so they cannot be handed
to the transform. It gets a map of pixel numbers in their place. Where the numbers end up says where
each pixel came from, and which pixels are padding, whatever value the transform fills with.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision import tv_tensors

from amp_zoo.data.images import to_uint8
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED, OUTSIDE
from amp_zoo.tasks.own_parts.augment import Augmentation, is_image
from amp_zoo.tasks.own_parts.building import dummy_images
from amp_zoo.tasks.own_parts.config import Section

_FIRST_NUMBER = 256  # above every colour that padding can have
_CONTRACT = (
    "a transform takes an Image (3, H, W) and two Masks (H, W), its labels and its pixels' "
    "numbers. It returns all three at one size, with the image in uint8 or in [0, 1]."
)


class Augmented(NamedTuple):
    image: Tensor  # (3, H, W)
    labels: Tensor  # uint8 (H, W), `IGNORED` in padding
    origins: Tensor  # (2, H, W): each pixel's x and y in the original, from −1 to 1, or `OUTSIDE`


class ImageAugmentation:
    """Transforms an image with its labels, if it has any, and tells where its pixels came from."""

    def __init__(self, section: Section, size: tuple[int, int]) -> None:
        self._transform = Augmentation(section, _CONTRACT, _fits)
        self._transform.check(*_inputs(to_uint8(dummy_images(3, *size)), None))

    def __call__(self, image: Tensor, labels: Tensor | None = None) -> Augmented:
        height, width = image.shape[1:]
        outputs = self._transform(*_inputs(image, labels))
        image, labels, numbers = (x.as_subclass(Tensor) for x in outputs)
        is_inside, index = numbers >= _FIRST_NUMBER, numbers - _FIRST_NUMBER
        x, y = (2 * (index % width) + 1) / width - 1, (2 * (index // width) + 1) / height - 1
        return Augmented(
            image.clamp(0, 1).float() if image.is_floating_point() else image,
            labels.to(torch.uint8).where(is_inside, IGNORED),
            torch.stack([x, y]).where(is_inside, OUTSIDE),
        )


def _inputs(image: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    size = image.shape[1:]
    if labels is None:
        labels = torch.full(size, IGNORED, dtype=torch.uint8)
    numbers = _FIRST_NUMBER + torch.arange(size.numel(), dtype=torch.int32).view(size)
    # Copies, since a transform may work in place, and the teachers need the original.
    return (
        tv_tensors.Image(image.clone()),
        tv_tensors.Mask(labels.clone()),
        tv_tensors.Mask(numbers),
    )


def _fits(image: Any, labels: Any, numbers: Any) -> bool:
    masks = labels, numbers
    if not (is_image(image) and all(isinstance(x, Tensor) for x in masks)):
        return False
    has_integers = not labels.is_floating_point() and numbers.dtype in (torch.int32, torch.int64)
    return has_integers and all(x.shape == image.shape[1:] for x in masks)
