"""Synthetic scenes: cut-outs of real photos that move over another photo, with exact flow.

Points are complex numbers x + iy, so that a turn with a zoom is one multiplication.
"""

import cmath
import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.data import draws

_MAX_CUTOUTS = 2
_SUPPORT = 0.8  # the part of a photo's half-width in which a layer's centre may lie


@dataclasses.dataclass(frozen=True)
class _Motion:
    """One layer's. In frame t its own point q is at centre + t · shift + twistᵗ · q."""

    shift: complex
    twist: complex
    offsets: Tensor  # of each pixel from the layer's centre, (T, H, W)
    cover: Tensor | None  # None for the background


@dataclasses.dataclass(frozen=True)
class Scene:
    frames: Tensor  # (T, 3, H, W)
    _motions: list[_Motion]

    def flows(self) -> Tensor:
        """From each frame to the next, (T − 1, 2, H, W)."""
        flows = torch.zeros(())
        for motion in self._motions:
            own = motion.shift + (motion.twist - 1) * motion.offsets
            flows = own if motion.cover is None else own.where(motion.cover > 0.5, flows)
        return torch.view_as_real(flows[:-1]).permute(0, 3, 1, 2)


def draw_scene(
    photos: Sequence[Tensor], size: tuple[int, int], frame_count: int, max_motion: float
) -> Scene:
    """`photos` are float (3, h, w).

    A layer shifts by up to `max_motion` pixels a frame, and turns and zooms a little.
    """
    (height, width), frames, motions = size, torch.empty(0), []
    times = [t - (frame_count - 1) / 2 for t in range(frame_count)]
    for layer in range(1 + draws.integer(1, _MAX_CUTOUTS)):
        centre = complex(draws.uniform(0, width), draws.uniform(0, height))
        shift = cmath.rect(draws.uniform(0, max_motion), draws.uniform(0, math.tau))
        twist = cmath.exp(
            complex(draws.uniform(-1, 1), draws.uniform(-1, 1)) * max_motion / 3 / max(size)
        )
        centres = torch.tensor([centre + t * shift for t in times]).view(-1, 1, 1)
        offsets = _pixels(height, width) - centres
        points = offsets * torch.tensor([twist**-t for t in times]).view(-1, 1, 1)
        cover = _blob(points, min(size)) if layer else None
        texture = _texture(draws.choice(photos), points)
        frames = texture if cover is None else frames.lerp_(texture, cover[:, None])
        motions.append(_Motion(shift, twist, offsets, cover))
    return Scene(frames, motions)


@functools.cache
def _pixels(height: int, width: int) -> Tensor:
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.complex(columns.float(), rows.float())


def _texture(photo: Tensor, points: Tensor) -> Tensor:
    """Sample a photo, at a random place, angle and zoom, at points (T, H, W)."""
    pose = cmath.rect(draws.log_uniform(0.7, 1.3), draws.uniform(0, math.tau))
    grid = torch.view_as_real(points * pose)
    # Axis by axis: broadcasting over a last axis of two is several times slower.
    for axis, side in zip(grid.unbind(-1), photo.shape[:0:-1], strict=True):
        axis.div_(side / 2).add_(draws.uniform(-_SUPPORT, _SUPPORT))
    photos = photo.expand(len(points), -1, -1, -1)
    return F.grid_sample(photos, grid, padding_mode="reflection", align_corners=False)


def _blob(points: Tensor, scene_side: int) -> Tensor:
    """How much of each pixel a random lobed shape around the origin covers."""
    radius = draws.uniform(0.15, 0.35) * scene_side
    x, y = points.real.contiguous(), points.imag.contiguous()
    lobes = torch.cos(draws.integer(2, 5) * torch.atan2(y, x) + draws.uniform(0, math.tau))
    outline = radius * (1 + draws.uniform(0, 0.25) * lobes)
    return (outline - torch.hypot(x, y) + 0.5).clamp(0, 1)
