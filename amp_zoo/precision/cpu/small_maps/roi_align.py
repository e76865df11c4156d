"""RoIAlign's gradient as matmuls. torchvision scatters it value by value, on one thread.

Bilinear sampling is separable: a region's output is rows @ map @ columnsᵀ.
"""

from typing import Any

import torch
from torch import Tensor

_MOST_PIXELS = 8192  # of one map: the matmul's cost grows with it, and scattering's does not


def backward(gradient: Tensor, regions: Tensor, scale: float, *sizes: Any) -> Tensor | None:
    bins_y, bins_x, count, channels, height, width, samples, aligned = sizes
    is_fp32 = gradient.dtype == regions.dtype == torch.float32
    if not is_fp32 or height * width > _MOST_PIXELS or samples < 1 or aligned:
        return None
    left, top, right, bottom = (scale * regions[:, 1:]).unbind(1)
    rows = _sampling(top, bottom, bins_y, samples, height)
    columns = _sampling(left, right, bins_x, samples, width)
    result = gradient.new_empty(count, height, width, channels)
    for image in range(count):
        inside = regions[:, 0] == image
        spread = torch.einsum("rcyx,rxw->rywc", gradient[inside], columns[inside])
        result[image] = torch.einsum("ryh,rywc->hwc", rows[inside], spread)
    return result.permute(0, 3, 1, 2)


def _sampling(start: Tensor, end: Tensor, bins: int, samples: int, side: int) -> Tensor:
    """Return each pixel's weight in each bin along one axis: (regions, bins, side)."""
    steps = (torch.arange(bins * samples).to(start) + 0.5) / (bins * samples)
    points = (start[:, None] + (end - start).clamp(min=1)[:, None] * steps)[..., None]
    weights = (1 - (points.clamp(0, side - 1) - torch.arange(side).to(start)).abs()).clamp(min=0)
    return (weights * ((points >= -1) & (points <= side))).unflatten(1, (bins, samples)).mean(2)
