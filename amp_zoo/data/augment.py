"""Random changes that all pictures of one sample (..., 3, H, W) undergo together."""

import math

import torch
from torch import Tensor

from amp_zoo.data import draws
from amp_zoo.data.images import resize, to_float


def random_crop(
    pictures: Tensor,
    crop: tuple[int, int],
    zooms: tuple[float, float],
    interest: Tensor | None = None,
) -> Tensor:
    """Zoom and crop uint8 pictures, and return floats. Small ones are zoomed until they fill it.

    With `interest`, a coarse map (h, w) of weights, the crop holds a point drawn by them.
    """
    height, width = pictures.shape[-2:]
    zoom = max(draws.log_uniform(*zooms), crop[0] / height, crop[1] / width)
    rows, columns = min(height, math.ceil(crop[0] / zoom)), min(width, math.ceil(crop[1] / zoom))
    if interest is None:
        top, left = draws.integer(0, height - rows), draws.integer(0, width - columns)
    else:
        y, x = divmod(int(torch.multinomial(interest.flatten(), 1)), interest.shape[1])
        top = _start_around(y * height // interest.shape[0], rows, height)
        left = _start_around(x * width // interest.shape[1], columns, width)
    return resize(to_float(pictures[..., top : top + rows, left : left + columns]), crop)


def _start_around(point: int, length: int, side: int) -> int:
    return min(max(point - draws.integer(0, length - 1), 0), side - length)


def jitter_colours(pictures: Tensor, strength: float) -> Tensor:
    """Shuffle the channels, and change the contrast and brightness of each."""
    if not strength:
        return pictures
    gains, offsets = (2 * torch.rand(2, 3, 1, 1) - 1) * strength
    shuffled = pictures.index_select(-3, torch.randperm(3))
    return shuffled.sub_(0.5).mul_(1 + gains).add_(0.5).add_(offsets / 2).clamp_(0, 1)
