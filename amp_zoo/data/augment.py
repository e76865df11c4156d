"""Augmentations that apply alike to all images (..., 3, H, W) of one sample.

A `draw_` function generates the random numbers, in a DataLoader worker. They are applied later, to
a whole batch on any device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amp_zoo.data import rng
from amp_zoo.data.images import resize, to_float

_LOW_32_BITS = 2**32 - 1
_HASH_MULTIPLIER = 0x45D9F3B  # odd, and too small to overflow an int64


def random_crop(images: Tensor, crop: tuple[int, int], zooms: tuple[float, float]) -> Tensor:
    """Zoom and crop the uint8 images of one sample, and return floats."""
    rows, columns = draw_window(images.shape[-2:], crop, zooms)
    return resize(to_float(images[..., rows, columns]), crop)


def draw_window(
    size: Sequence[int],
    crop: tuple[int, int],
    zooms: tuple[float, float],
    weights: Tensor | None = None,
) -> tuple[slice, slice]:
    """Return random rows and columns that fill `crop` at a random zoom, or more for a small image.

    With `weights`, a coarse map (h, w), the window holds a point sampled in proportion to them.
    """
    height, width = size
    zoom = max(rng.log_uniform(*zooms), crop[0] / height, crop[1] / width)
    rows, columns = min(height, math.ceil(crop[0] / zoom)), min(width, math.ceil(crop[1] / zoom))
    if weights is None:
        top, left = rng.integer(0, height - rows), rng.integer(0, width - columns)
    else:
        y, x = divmod(int(torch.multinomial(weights.flatten(), 1)), weights.shape[1])
        top = _start_around(y * height // weights.shape[0], rows, height)
        left = _start_around(x * width // weights.shape[1], columns, width)
    return slice(top, top + rows), slice(left, left + columns)


def _start_around(point: int, length: int, side: int) -> int:
    """Return a random start for a range of `length` that holds `point` and fits in `side`."""
    return min(max(point - rng.integer(0, length - 1), 0), side - length)


class Colours(NamedTuple):
    """A colour jitter: an order of the channels, and their contrast and brightness.

    Each is (..., 3, 1, 1).
    """

    order: Tensor
    contrast: Tensor
    brightness: Tensor


def draw_colours(strength: float) -> Colours:
    """Return a random colour jitter, which changes contrast by up to the fraction `strength`."""
    gains, offsets = (2 * torch.rand(2, 3, 1, 1) - 1) * strength
    return Colours(torch.randperm(3).view(3, 1, 1), 1 + gains, offsets / 2)


def recolour(images: Tensor, colours: Colours) -> Tensor:
    """Apply each sample's colours to its images: (B, T, 3, H, W) for a batch."""
    order, contrast, brightness = (x.unsqueeze(-4) for x in colours)
    shuffled = images.gather(-3, order.expand(images.shape))
    return shuffled.sub_(0.5).mul_(contrast).add_(0.5).add_(brightness).clamp_(0, 1)


def jitter_colours(image: Tensor, strength: float) -> Tensor:
    """Recolour one image (3, H, W) at random."""
    return recolour(image[None], draw_colours(strength))[0] if strength else image


def draw_noise_seed() -> int:
    """Return a random seed for `seeded_noise`."""
    return rng.integer(0, _LOW_32_BITS)


def seeded_noise(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Return standard normal noise (B, *shape) for B seeds, the same on every device.

    Each device's `randn` gives other numbers, so this hashes the seed plus each value's position.
    """
    bits = seeds[:, None] + torch.arange(math.prod(shape), device=seeds.device)
    bits &= _LOW_32_BITS
    for _ in range(3):
        bits ^= bits >> 16
        bits.mul_(_HASH_MULTIPLIER).bitwise_and_(_LOW_32_BITS)
    uniform = (bits >> 9).float().add_(0.5).div_(2**22).sub_(1)  # strictly between −1 and 1
    return uniform.erfinv_().mul_(math.sqrt(2)).view(-1, *shape)
