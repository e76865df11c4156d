"""Warp images by a flow, resize flows, and find occluded pixels.

A flow is (N, 2, H, W): u to the right and v downward, in pixels of its own resolution.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.networks.any_size import is_same_size


def destinations(flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each pixel lands: x and y, each (N, H, W)."""
    height, width = flow.shape[-2:]
    columns = torch.arange(width, device=flow.device, dtype=flow.dtype)
    rows = torch.arange(height, device=flow.device, dtype=flow.dtype)
    return columns + flow[:, 0], rows[:, None] + flow[:, 1]


def warp(source: Tensor, flow: Tensor) -> Tensor:
    """Return source(x + flow(x)), bilinear, with the border repeated outside the frame."""
    height, width = flow.shape[-2:]
    x, y = destinations(flow)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
    # NaN coordinates crash grid_sample's backward on a CPU. The NaN is kept, in the result.
    warped = F.grid_sample(source, grid.nan_to_num(), padding_mode="border", align_corners=False)
    return warped + 0 * (x + y).detach()[:, None]


class Warp(nn.Module):
    """Calls `warp`. It is a module so that `keep_fp32` can name it."""

    def forward(self, source: Tensor, flow: Tensor) -> Tensor:
        return warp(source, flow)


def resize_flow(flow: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resample a flow, and rescale its vectors to the new pixels."""
    height, width = flow.shape[-2:]
    if is_same_size((height, width), size):
        return flow
    u, v = F.interpolate(flow, size, mode="bilinear").unbind(1)
    return torch.stack([u * (size[1] / width), v * (size[0] / height)], dim=1)


def neighbours(maps: Tensor, radius: int, repeat_edge: bool = False) -> list[Tensor]:
    """Return (..., H, W) shifted by each offset of a square window, in row order.

    Beyond the edge are zeros, or with `repeat_edge` the nearest pixel. This is for compiled code,
    where arithmetic on all of the shifts becomes one loop.
    """
    height, width = maps.shape[-2:]
    for dim in (-1, -2):  # Inductor would repeat F.pad's bounds checks for every shift
        before, after = maps.narrow(dim, 0, 1), maps.narrow(dim, -1, 1)
        if not repeat_edge:
            before = after = torch.zeros_like(before)
        maps = torch.cat([before] * radius + [maps] + [after] * radius, dim)
    offsets = itertools.product(range(2 * radius + 1), repeat=2)
    return [maps[..., y : y + height, x : x + width] for y, x in offsets]


def lands_in_frame(flow: Tensor) -> Tensor:
    """Return a mask (N, 1, H, W): 1 where the flow ends inside the frame, else 0."""
    height, width = flow.shape[-2:]
    x, y = destinations(flow)
    inside = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)
    return inside[:, None].to(flow.dtype)


def forward_backward_visibility(flow: Tensor, reverse: Tensor) -> Tensor:
    """Return a mask (N, 1, H, W): 1 where the reverse flow leads back to the start, else 0."""
    back = warp(reverse, flow)
    mismatch = (flow + back).square().sum(1, keepdim=True)
    squared_lengths = (flow.square() + back.square()).sum(1, keepdim=True)
    return (mismatch <= 0.01 * squared_lengths + 0.5).to(flow.dtype)


def range_map_visibility(reverse: Tensor) -> Tensor:
    """Return how much of the other frame flows back onto each pixel, up to 1, as (N, 1, H, W).

    `reverse` is the flow from the other frame to this one. A pixel that nothing flows back onto
    is occluded in the other frame.
    """
    batch_size, _, height, width = reverse.shape
    x, y = (axis.flatten(1) for axis in destinations(reverse))
    total = x.new_zeros(batch_size, height * width)
    for column in (x.floor(), x.floor() + 1):
        for row in (y.floor(), y.floor() + 1):
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            weight = (1 - (x - column).abs()) * (1 - (y - row).abs())
            index = row.where(inside, 0).long() * width + column.where(inside, 0).long()
            total.scatter_add_(1, index.clamp(max=height * width - 1), weight.where(inside, 0))
    return total.view(batch_size, 1, height, width).clamp(max=1)
