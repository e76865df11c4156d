"""Weak and strong views, and the one transform that carries anything into them.

A view is an affine matrix (3, 3) from its own coordinates to its parent's, both running from −1
to 1 across the picture. Pixels, labels, features and distances all go through `carry`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.data import draws
from amp_zoo.data.images import to_float, to_uint8

IGNORED = 255
_GREY = 0.5


class Carried(NamedTuple):
    values: Tensor  # (N, C, h, w)
    valid: Tensor  # bool (N, h, w): false where the view looks past its parent


def carry(maps: Tensor, views: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Carried:
    """Resample a parent's maps (N, C, H, W), of any resolution, into views (N, 3, 3)."""
    grid = F.affine_grid(views[:, :2], [len(maps), 1, *size], align_corners=False)
    values = F.grid_sample(maps, grid.to(maps.dtype), mode, "border", align_corners=False)
    return Carried(values, (grid.abs() <= 1).all(-1))


def carry_labels(labels: Tensor, views: Tensor, size: tuple[int, ...]) -> Tensor:
    """Carry (N, H, W) by nearest pixel. What a view does not see is `IGNORED`."""
    values, valid = carry(labels[:, None].to(views.dtype), views, size, "nearest")
    return values[:, 0].long().where(valid, IGNORED)


class Carry(nn.Module):
    """`carry` as a module, so that the fp32 set can name it. It takes labels too."""

    def forward(self, maps: Tensor, views: Tensor, size: tuple[int, ...], mode: str) -> Carried:
        if maps.is_floating_point():
            return carry(maps, views, size, mode)
        labels = carry_labels(maps, views, size)
        return Carried(labels, labels != IGNORED)


def render(picture: Tensor, view: Tensor, size: tuple[int, ...]) -> Tensor:
    """The view of a picture (3, H, W) in [0, 1], grey where it looks past it."""
    # Bilinear sampling would blur every view, and evaluation would meet sharper pictures.
    values, valid = carry(picture[None], view[None], size, "bicubic")
    return values[0].clamp(0, 1).where(valid, _GREY)


def draw_weak_view(
    size: tuple[int, ...], crop: tuple[int, int], zooms: tuple[float, float]
) -> Tensor:
    """Zoom a picture of `size`, crop it, and flip it half of the time."""
    zoom = draws.uniform(*zooms)
    high, wide = (cropped / (zoom * side) for cropped, side in zip(crop, size, strict=True))
    x, y = (draws.uniform(-1, 1) * abs(1 - extent) for extent in (wide, high))
    return _affine(draws.choice([wide, -wide]), 0, x, 0, high, y)


def draw_strong_view(weak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the strong picture, its view of the weak one, and where it is not cut out."""
    height, width = weak.shape[-2:]
    pixels, view = to_uint8(weak), _affine(draws.choice([1, -1]), 0, 0, 0, 1, 0)
    for _ in range(2):
        name, strength = draws.choice([*COLOUR_CHANGES, *MOVES]), draws.integer(1, 9) / 10
        if not draws.chance(0.5):
            continue
        if name in COLOUR_CHANGES:
            pixels = COLOUR_CHANGES[name](pixels, strength)
        else:
            view = view @ MOVES[name](draws.choice([1, -1]) * strength, width / height)
    side = min(height, width) // 3
    top, left = draws.integer(0, height - side), draws.integer(0, width - side)
    uncut = torch.ones(height, width, dtype=torch.bool)
    uncut[top : top + side, left : left + side] = False
    return render(to_float(pixels), view, (height, width)).where(uncut, _GREY), view, uncut


def _affine(*rows: float) -> Tensor:
    return torch.tensor([*rows, 0.0, 0.0, 1.0]).view(3, 3)


def _rotation(strength: float, aspect: float) -> Tensor:
    cos, sin = math.cos(strength * math.pi / 6), math.sin(strength * math.pi / 6)
    return _affine(cos, -sin / aspect, 0, sin * aspect, cos, 0)


def _fading(adjust: Callable[[Tensor, float], Tensor]) -> Callable[[Tensor, float], Tensor]:
    return lambda pixels, strength: adjust(pixels, 0.05 + 0.9 * strength)


# Each takes uint8 pixels and a strength from 0.1 to 0.9.
COLOUR_CHANGES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda pixels, _: pixels,
    "autocontrast": lambda pixels, _: transforms.autocontrast(pixels),
    "equalise": lambda pixels, _: transforms.equalize(pixels),
    "brightness": _fading(transforms.adjust_brightness),
    "colour": _fading(transforms.adjust_saturation),
    "contrast": _fading(transforms.adjust_contrast),
    "sharpness": _fading(transforms.adjust_sharpness),
    "posterise": lambda pixels, strength: transforms.posterize(pixels, 4 + int(4 * strength)),
    "solarise": lambda pixels, strength: transforms.solarize(pixels, 256 * (1 - strength)),
}
# Each takes a signed strength, and the picture's width over its height.
MOVES: dict[str, Callable[[float, float], Tensor]] = {
    "rotate": _rotation,
    "shear_x": lambda strength, aspect: _affine(1, 0.3 * strength / aspect, 0, 0, 1, 0),
    "shear_y": lambda strength, aspect: _affine(1, 0, 0, 0.3 * strength * aspect, 1, 0),
    "shift_x": lambda strength, _: _affine(1, 0, 0.6 * strength, 0, 1, 0),
    "shift_y": lambda strength, _: _affine(1, 0, 0, 0, 1, 0.6 * strength),
}
