"""Random changes that all pictures of one sample (..., 3, H, W) undergo together."""

import math

import torch
from torch import Tensor

from amp_zoo.data import draws
from amp_zoo.data.images import resize, to_float


def random_crop(pictures: Tensor, crop: tuple[int, int], zooms: tuple[float, float]) -> Tensor:
    """Zoom and crop uint8 pictures, and return floats. Small ones are zoomed until they fill it."""
    height, width = pictures.shape[-2:]
    zoom = max(draws.log_uniform(*zooms), crop[0] / height, crop[1] / width)
    rows, columns = min(height, math.ceil(crop[0] / zoom)), min(width, math.ceil(crop[1] / zoom))
    top, left = draws.integer(0, height - rows), draws.integer(0, width - columns)
    return resize(to_float(pictures[..., top : top + rows, left : left + columns]), crop)


def jitter_colours(pictures: Tensor, strength: float) -> Tensor:
    """Shuffle the channels, and change the contrast and brightness of each."""
    if not strength:
        return pictures
    gains, offsets = (2 * torch.rand(2, 3, 1, 1) - 1) * strength
    shuffled = pictures[..., torch.randperm(3), :, :]
    return ((shuffled - 0.5) * (1 + gains) + 0.5 + offsets / 2).clamp(0, 1)
