"""The local cost volume of PWC networks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE = 4


class Correlation(nn.Module):
    """Computes the cost volume: the channel mean of first(x) · second(x + shift), for each shift.

    Takes two maps (N, C, H, W), and returns (N, (2 radius + 1)², H, W), the shifts in row order.
    Each tile of `first` is multiplied with all of its surroundings in `second` in one batched
    matmul, from which the shifts are picked. That replaces 81 passes over memory, runs on tensor
    cores, and accumulates in fp32.
    """

    picks: Tensor

    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius, self.reach = radius, _TILE + 2 * radius
        tile, shifts = torch.arange(_TILE), torch.arange(2 * radius + 1)
        y, x, dy, dx = torch.meshgrid(tile, tile, shifts, shifts, indexing="ij")
        picks = (y * _TILE + x) * self.reach**2 + (y + dy) * self.reach + x + dx
        self.register_buffer("picks", picks.flatten(), persistent=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        batch_size, channels, height, width = first.shape
        extra_y, extra_x, radius = -height % _TILE, -width % _TILE, self.radius
        first = F.pad(first / channels, [0, extra_x, 0, extra_y])
        second = F.pad(second, [radius, radius + extra_x, radius, radius + extra_y])
        dot_products = _tiles(first, _TILE) @ _tiles(second, self.reach).transpose(1, 2)
        rows, columns = (side // _TILE for side in first.shape[-2:])
        costs = dot_products.flatten(1).index_select(1, self.picks)
        costs = costs.view(batch_size, rows, columns, _TILE, _TILE, -1).transpose(2, 3)
        costs = costs.reshape(batch_size, rows * _TILE, columns * _TILE, -1)
        return costs[:, :height, :width].permute(0, 3, 1, 2)


def _tiles(features: Tensor, side: int) -> Tensor:
    """Cut (N, C, H, W) into squares that start every `_TILE` pixels: (N × tiles, side², C)."""
    batch_size, channels, height, width = features.shape
    within = torch.arange(side, device=features.device)
    rows = torch.arange(0, height - side + 1, _TILE, device=features.device)[:, None] + within
    columns = torch.arange(0, width - side + 1, _TILE, device=features.device)[:, None] + within
    pixels = rows[:, None, :, None] * width + columns[None, :, None, :]
    flat = features.permute(0, 2, 3, 1).reshape(batch_size, height * width, channels)
    return flat.index_select(1, pixels.flatten()).view(-1, side * side, channels)
