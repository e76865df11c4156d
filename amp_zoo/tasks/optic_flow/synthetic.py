"""Synthetic scenes: cut-outs of real photos that move over another photo, with exact flow.

Points are complex numbers x + iy, so that a turn with a zoom is one multiplication.
"""

import cmath
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.data import draws

_MAX_CUTOUTS = 2
_SUPPORT = 0.8  # the part of a photo's half-width in which a layer's centre may lie


def draw_scene(
    photos: Sequence[Tensor], size: tuple[int, int], frame_count: int, max_motion: float
) -> tuple[Tensor, Tensor]:
    """Return frames (T, 3, H, W) and the flow (T − 1, 2, H, W) from each to the next.

    `photos` are float (3, h, w). A layer shifts by up to `max_motion` pixels a frame, and turns
    and zooms a little.
    """
    height, width = size
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    pixels = torch.complex(columns.float(), rows.float())
    frames, flows = torch.zeros(frame_count, 3, *size), torch.zeros_like(pixels)
    for layer in range(1 + draws.integer(1, _MAX_CUTOUTS)):
        centre = complex(draws.uniform(0, width), draws.uniform(0, height))
        shift = cmath.rect(draws.uniform(0, max_motion), draws.uniform(0, math.tau))
        twist = cmath.exp(
            complex(draws.uniform(-1, 1), draws.uniform(-1, 1)) * max_motion / 3 / max(size)
        )
        # In frame t the layer's own point q is at centre + t · shift + twistᵗ · q.
        times = [t - (frame_count - 1) / 2 for t in range(frame_count)]
        offsets = pixels - torch.tensor([centre + t * shift for t in times])[:, None, None]
        points = offsets * torch.tensor([twist**-t for t in times])[:, None, None]
        cover = _blob(points, min(size)) if layer else torch.ones(frame_count, *size)
        frames = torch.lerp(frames, _texture(draws.choice(photos), points), cover[:, None])
        flows = torch.where(cover > 0.5, shift + (twist - 1) * offsets, flows)
    return frames, torch.view_as_real(flows[:-1]).permute(0, 3, 1, 2)


def _texture(photo: Tensor, points: Tensor) -> Tensor:
    """Sample a photo, at a random place, angle and zoom, at points (T, H, W)."""
    pose = cmath.rect(draws.log_uniform(0.7, 1.3), draws.uniform(0, math.tau))
    place = torch.tensor([draws.uniform(-_SUPPORT, _SUPPORT) for _ in "xy"])
    grid = torch.view_as_real(points * pose) * 2 / torch.tensor(photo.shape[:0:-1]) + place
    photos = photo.expand(len(points), -1, -1, -1)
    return F.grid_sample(photos, grid, padding_mode="reflection", align_corners=False)


def _blob(points: Tensor, scene_side: int) -> Tensor:
    """How much of each pixel a random lobed shape around the origin covers."""
    radius = draws.uniform(0.15, 0.35) * scene_side
    x, y = torch.view_as_real(points).permute(3, 0, 1, 2).contiguous()
    lobes = torch.cos(draws.integer(2, 5) * torch.atan2(y, x) + draws.uniform(0, math.tau))
    outline = radius * (1 + draws.uniform(0, 0.25) * lobes)
    return (outline - torch.hypot(x, y) + 0.5).clamp(0, 1)
