"""Make the weak and strong augmented views, and warp any map into them.

A view is an affine matrix (3, 3) from its coordinates to those of its parent, the image that it is
cut from. Both run from −1 to 1 across the image. Pixels, labels, features and distances are all
warped by the same matrix, so they stay aligned.

After `task.augment` no matrix describes the target's weak view. It is then a sampling grid
(h, w, 2) of those coordinates, which `warp` takes too.

The `random_` functions choose a view's parameters, in a worker. The `render_` functions compute its
pixels, on the device, and never make the host wait for it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.data import rng
from amp_zoo.data.images import to_float, to_uint8

IGNORED = 255
OUTSIDE = 2.0  # a coordinate past the image's edge
_GREY = 0.5


class Warped(NamedTuple):
    values: Tensor  # (N, C, h, w)
    valid: Tensor  # bool (N, h, w): false where the view looks past its parent


class StrongView(NamedTuple):
    """The random parameters of a strong view."""

    view: Tensor  # (3, 3), of the weak view
    colour_changes: list[tuple[str, float]]  # names in `COLOUR_CHANGES`, with their strengths
    cutout: Tensor  # the top and left of the square that is cut out


def _sampling_grid(views: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return each pixel's (x, y) in the parent, (N, h, w, 2), and whether that lies inside it.

    `F.affine_grid` does this with a matmul, which TF32 may round by a pixel of a large image.
    """
    if views.ndim == 4:  # they are grids already
        return views, views.abs().amax(-1) <= 1
    y, x = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=views.device) for n in size)
    along_x, along_y, centre = views[:, None, None, :2].unbind(-1)
    grid = (centre + x[:, None] * along_x) + y[:, None, None] * along_y
    return grid, grid.abs().amax(-1) <= 1


def _sample(maps: Tensor, grid: Tensor, mode: str) -> Tensor:
    return F.grid_sample(maps, grid.to(maps.dtype), mode, "border", align_corners=False)


def warp(maps: Tensor, views: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Warped:
    """Resample a parent's maps (N, C, H, W), of any resolution, into views (N, 3, 3)."""
    grid, valid = _sampling_grid(views, size)
    return Warped(_sample(maps, grid, mode), valid)


def warp_labels(labels: Tensor, views: Tensor, size: tuple[int, ...]) -> Tensor:
    """Warp labels (N, H, W) by nearest neighbour. Past the parent's edge they are `IGNORED`."""
    values, valid = warp(labels[:, None].to(views.dtype), views, size, "nearest")
    return values[:, 0].long().where(valid, IGNORED)


class Warp(nn.Module):
    """Calls `warp` or `warp_labels`. It is a module so that `keep_fp32` can name it."""

    def forward(self, maps: Tensor, views: Tensor, size: tuple[int, ...], mode: str) -> Warped:
        if maps.is_floating_point():
            return warp(maps, views, size, mode)
        labels = warp_labels(maps, views, size)
        return Warped(labels, labels != IGNORED)


def _warp_each(maps: Sequence[Tensor], views: Tensor, size: tuple[int, ...], mode: str) -> Warped:
    """Warp maps (C, H, W) that differ in size, each into its view."""
    grids, valid = _sampling_grid(views, size)
    values = [_sample(x[None], grid[None], mode) for x, grid in zip(maps, grids, strict=True)]
    return Warped(torch.cat(values), valid)


def render_images(images: Sequence[Tensor], views: Tensor, size: tuple[int, ...]) -> Tensor:
    """Render a view of each uint8 image (3, H, W), in [0, 1]. It is grey past the image's edge."""
    # Bilinear sampling would blur every view, and evaluation would meet sharper images.
    values, valid = _warp_each([to_float(x) for x in images], views, size, "bicubic")
    return values.clamp(0, 1).where(valid[:, None], _GREY)


def render_labels(labels: Sequence[Tensor], views: Tensor, size: tuple[int, ...]) -> Tensor:
    """Render a view of each label map (H, W). It is `IGNORED` past the map's edge."""
    values, valid = _warp_each([x[None].float() for x in labels], views, size, "nearest")
    return values[:, 0].long().where(valid, IGNORED)


def render_origins(origins: Sequence[Tensor], views: Tensor, size: tuple[int, ...]) -> Tensor:
    """Turn views of augmented images into sampling grids (N, h, w, 2) of the original images."""
    values, valid = _warp_each(origins, views, size, "nearest")
    return values.where(valid[:, None], OUTSIDE).permute(0, 2, 3, 1).contiguous()


def quarter_size(images: Tensor) -> tuple[int, int]:
    """Return ¼ of the images' height and width, at which all target losses are computed."""
    return images.shape[-2] // 4, images.shape[-1] // 4


def render_strong(weak: Tensor, strong_views: Sequence[StrongView]) -> tuple[Tensor, Tensor]:
    """Render the strong views of weak ones (N, 3, h, w). Also return where they are not cut out."""
    size, recoloured = weak.shape[-2:], []
    for pixels, strong in zip(to_uint8(weak), strong_views, strict=True):
        for name, strength in strong.colour_changes:
            pixels = COLOUR_CHANGES[name](pixels, strength)
        recoloured.append(pixels)
    images = render_images(recoloured, torch.stack([x.view for x in strong_views]), size)

    corners, side = torch.stack([x.cutout for x in strong_views]), _cutout_side(size)
    rows = torch.arange(size[0], device=weak.device) - corners[:, :1]
    columns = torch.arange(size[1], device=weak.device) - corners[:, 1:]
    uncut_rows = (rows < 0) | (rows >= side)
    uncut_columns = (columns < 0) | (columns >= side)
    uncut = uncut_rows[:, :, None] | uncut_columns[:, None]
    return images.where(uncut[:, None], _GREY), uncut


def random_weak_view(
    size: tuple[int, ...], crop: tuple[int, int], zooms: tuple[float, float]
) -> Tensor:
    """Return the matrix of a random zoom, crop and horizontal flip of an image of `size`."""
    zoom = rng.uniform(*zooms)
    height, width = (cropped / (zoom * side) for cropped, side in zip(crop, size, strict=True))
    x, y = (rng.uniform(-1, 1) * abs(1 - extent) for extent in (width, height))
    return _affine(rng.choice([width, -width]), 0, x, 0, height, y)


def random_strong_view(size: tuple[int, ...]) -> StrongView:
    """Choose a flip, up to two colour or geometric changes, and a cutout, for a view of `size`."""
    height, width = size
    view, colour_changes = _affine(rng.choice([1, -1]), 0, 0, 0, 1, 0), []
    for _ in range(2):
        name = rng.choice([*COLOUR_CHANGES, *GEOMETRIC_CHANGES])
        strength = rng.integer(1, 9) / 10
        if not rng.bernoulli(0.5):
            continue
        if name in COLOUR_CHANGES:
            colour_changes.append((name, strength))
        else:
            view = view @ GEOMETRIC_CHANGES[name](rng.choice([1, -1]) * strength, width / height)
    cutout = [rng.integer(0, side - _cutout_side(size)) for side in size]
    return StrongView(view, colour_changes, torch.tensor(cutout))


def _cutout_side(size: tuple[int, ...]) -> int:
    return min(size) // 3


def _affine(*rows: float) -> Tensor:
    return torch.tensor([*rows, 0.0, 0.0, 1.0]).view(3, 3)


def _rotation(strength: float, aspect: float) -> Tensor:
    cos, sin = math.cos(strength * math.pi / 6), math.sin(strength * math.pi / 6)
    return _affine(cos, -sin / aspect, 0, sin * aspect, cos, 0)


def _adjust_sharpness(pixels: Tensor, factor: float) -> Tensor:
    """Adjust sharpness as torchvision does, without its host wait for copying the kernel."""
    values = pixels.float()
    inner = values[:, 1:-1, 1:-1]
    # The kernel weighs the centre by 5, and each neighbour by 1.
    blurred = (F.avg_pool2d(values, 3, stride=1, divisor_override=1) + 4 * inner) / 13
    inner.add_(blurred.round() - inner, alpha=1 - factor)
    return values.clamp(0, 255).to(torch.uint8)


def _fading(adjust: Callable[[Tensor, float], Tensor]) -> Callable[[Tensor, float], Tensor]:
    """Wrap a torchvision adjustment, so that a strength gives it a factor below 1."""
    return lambda pixels, strength: adjust(pixels, 0.05 + 0.9 * strength)


# Each takes uint8 pixels and a strength from 0.1 to 0.9.
COLOUR_CHANGES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda pixels, _: pixels,
    "autocontrast": lambda pixels, _: transforms.autocontrast(pixels),
    "equalise": lambda pixels, _: transforms.equalize(pixels),
    "brightness": _fading(transforms.adjust_brightness),
    "colour": _fading(transforms.adjust_saturation),
    "contrast": _fading(transforms.adjust_contrast),
    "sharpness": _fading(_adjust_sharpness),
    "posterise": lambda pixels, strength: transforms.posterize(pixels, 4 + int(4 * strength)),
    "solarise": lambda pixels, strength: transforms.solarize(pixels, 256 * (1 - strength)),
}
# Each takes a signed strength, and the image's width over its height.
GEOMETRIC_CHANGES: dict[str, Callable[[float, float], Tensor]] = {
    "rotate": _rotation,
    "shear_x": lambda strength, aspect: _affine(1, 0.3 * strength / aspect, 0, 0, 1, 0),
    "shear_y": lambda strength, aspect: _affine(1, 0, 0, 0.3 * strength * aspect, 1, 0),
    "shift_x": lambda strength, _: _affine(1, 0, 0.6 * strength, 0, 1, 0),
    "shift_y": lambda strength, _: _affine(1, 0, 0, 0, 1, 0.6 * strength),
}
