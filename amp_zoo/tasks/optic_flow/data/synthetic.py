"""Synthetic scenes: cut-outs of real photos that move over another photo, with exact flow.

A worker picks a scene's few dozen random parameters, and the device renders a whole batch from
them. The worker treats points as complex numbers x + iy, so that a rotation with a zoom is one
multiplication.
"""

import cmath
import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.data import rng
from amp_zoo.data.images import to_float
from amp_zoo.data.photos import Split, sample_photos

_MAX_CUTOUTS = 2
_PHOTO_SIDE = 192  # small enough that a 64 px scene shows texture to track
_SUPPORT = 0.8  # the fraction of a photo's half-width in which a layer's centre may lie
_NO_OUTLINE = (-1.0, 0.0, 0.0, 0.0)  # a negative radius covers no pixel
_TO_LAYER, _TO_PHOTO, _TO_FLOW = range(3)


class Scene(NamedTuple):
    """The L layers of a scene, background first. In a batch, each tensor has one more axis.

    Three affine maps take each frame's pixels (x, y, 1) to the layer's coordinates, to its
    photo's, which span 0 to 1, and to their motion until the next frame.
    """

    photo: Tensor  # (L,) indices into the split's photos
    outline: Tensor  # (L, 4): the radius, and the number, phase and depth of the lobes
    maps: Tensor  # (L, T, 3, 2, 3)


def random_scene(split: Split, size: tuple[int, int], frame_count: int, max_motion: float) -> Scene:
    """Return a scene whose layers shift by up to `max_motion` pixels a frame, rotate and zoom."""
    layers = [
        _random_layer(split, size, frame_count, max_motion, is_cutout=number > 0)
        for number in range(1 + rng.integer(1, _MAX_CUTOUTS))
    ]
    # All scenes need one shape. As a cut-out, the background has no outline, so it is invisible.
    layers += [layers[0]] * (1 + _MAX_CUTOUTS - len(layers))
    photo, outline, maps = zip(*layers, strict=True)
    return Scene(torch.tensor(photo), torch.tensor(outline), torch.tensor(maps))


def _random_layer(
    split: Split, size: tuple[int, int], frame_count: int, max_motion: float, is_cutout: bool
) -> tuple[int, tuple[float, ...], list[Any]]:
    """Return one layer's photo, outline and affine maps.

    At time t, the layer's point q is at centre + t · shift + rotationᵗ · q. `rotation` also zooms.
    """
    height, width = size
    centre = complex(rng.uniform(0, width), rng.uniform(0, height))
    shift = cmath.rect(rng.uniform(0, max_motion), rng.uniform(0, math.tau))
    log_zoom, angle = rng.uniform(-1, 1), rng.uniform(-1, 1)
    rotation = cmath.exp(complex(log_zoom, angle) * max_motion / 3 / max(size))
    outline = _random_outline(min(size)) if is_cutout else _NO_OUTLINE
    photos = sample_photos(split, _PHOTO_SIDE)
    photo = rng.integer(0, len(photos) - 1)
    pose = cmath.rect(rng.log_uniform(0.7, 1.3), rng.uniform(0, math.tau))
    origin_x, origin_y = ((1 + rng.uniform(-_SUPPORT, _SUPPORT)) / 2 for _ in "xy")
    _, photo_height, photo_width = photos[photo].shape

    maps = []
    for frame in range(frame_count):
        time = frame - (frame_count - 1) / 2
        moved_centre, unrotate = centre + time * shift, rotation**-time
        to_photo_x, _ = _affine(pose * unrotate / photo_width, moved_centre, origin_x)
        _, to_photo_y = _affine(pose * unrotate / photo_height, moved_centre, origin_y * 1j)
        to_flow = _affine(rotation - 1, moved_centre, shift)
        maps.append((_affine(unrotate, moved_centre), (to_photo_x, to_photo_y), to_flow))
    return photo, outline, maps


def _random_outline(scene_side: int) -> tuple[float, float, float, float]:
    radius = rng.uniform(0.15, 0.35) * scene_side
    return radius, rng.integer(2, 5), rng.uniform(0, math.tau), rng.uniform(0, 0.25)


def _affine(
    factor: complex, centre: complex, shift: complex = 0
) -> tuple[list[float], list[float]]:
    """Return the 2×3 matrix of z → factor · (z − centre) + shift."""
    offset = shift - factor * centre
    return [factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]


def render(scenes: Scene, split: Split, size: tuple[int, int]) -> Tensor:
    """Return the frames (B, T, 3, H, W) of a batch of scenes, on the batch's device."""
    textures, alphas = _textures(scenes, split, size), _alphas(scenes, size)
    frames = textures[:, 0]
    for cutout in range(_MAX_CUTOUTS):
        frames = frames.lerp(textures[:, 1 + cutout], alphas[:, cutout, :, None])
    return frames.contiguous()


def render_one(scene: Scene, split: Split, size: tuple[int, int]) -> Tensor:
    """Return the frames (T, 3, H, W) of one scene."""
    return render(default_collate([scene]), split, size)[0]


def true_flows(scenes: Scene, size: tuple[int, int]) -> Tensor:
    """Return the flow from each frame to the next, (B, T − 1, 2, H, W)."""
    motions, alphas = _map_pixels(scenes.maps[:, :, :, _TO_FLOW], size), _alphas(scenes, size)
    flows = motions[:, 0]
    for cutout in range(_MAX_CUTOUTS):
        flows = motions[:, 1 + cutout].where(alphas[:, cutout, :, None] > 0.5, flows)
    return flows[:, :-1]


def _map_pixels(matrices: Tensor, size: tuple[int, int]) -> Tensor:
    """Apply affine maps (..., 2, 3) to all pixels: (..., 2, H, W). TF32 would round a matmul."""
    y, x = (torch.arange(side, device=matrices.device, dtype=matrices.dtype) for side in size)
    per_x, per_y, offset = matrices[..., None, None].unbind(-3)
    return per_x * x + torch.addcmul(offset, per_y, y[:, None])


def _alphas(scenes: Scene, size: tuple[int, int]) -> Tensor:
    """Return how much of each pixel each cut-out covers, (B, L − 1, T, H, W)."""
    x, y = _map_pixels(scenes.maps[:, 1:, :, _TO_LAYER], size).unbind(-3)
    radius, lobes, phase, depth = scenes.outline[:, 1:, :, None, None, None].unbind(2)
    wave = torch.atan2(y, x).mul_(lobes).add_(phase).cos_()
    return wave.mul_(radius * depth).add_(radius + 0.5).sub_(torch.hypot(x, y)).clamp_(0, 1)


def _textures(scenes: Scene, split: Split, size: tuple[int, int]) -> Tensor:
    """Sample each layer's photo, mirrored beyond its edges: (B, L, T, 3, H, W)."""
    photos, extents = _padded_photos(split, scenes.photo.device)
    indices = scenes.photo.flatten()
    # (B × L, 2, T, H, W): x and y stay apart, as a last axis of two is slow on a CPU.
    to_photo = scenes.maps[:, :, :, _TO_PHOTO].flatten(0, 1).transpose(1, 2)
    points = _map_pixels(to_photo.contiguous(), size)
    # grid_sample would mirror at the edges of the padding, not of the photo.
    points = points.sub_((points / 2).round_(), alpha=2).abs_().flatten(2, 3)
    grid = points.mul_(2 * extents[indices, :, None, None]).sub_(1).permute(0, 2, 3, 1)
    textures = F.grid_sample(
        photos.index_select(0, indices), grid, padding_mode="border", align_corners=False
    )
    return textures.view(*scenes.photo.shape, 3, -1, *size).transpose(2, 3)


@functools.cache
def _padded_photos(split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the photos in squares (P, 3, S, S), and the fraction (P, 2) that each fills."""
    photos = sample_photos(split, _PHOTO_SIDE)
    squares = [
        F.pad(to_float(x), [0, _PHOTO_SIDE - x.shape[2], 0, _PHOTO_SIDE - x.shape[1]], "replicate")
        for x in photos
    ]
    extents = torch.tensor([(x.shape[2], x.shape[1]) for x in photos]) / _PHOTO_SIDE
    return torch.stack(squares).contiguous().to(device), extents.to(device)
