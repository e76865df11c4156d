"""The census loss, which is robust to changes of brightness between frames.

The census transform describes a pixel by whether each neighbour is brighter or darker than it.
"""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow.geometry import neighbours

Region = tuple[EllipsisType, slice, slice]

_SIGN_SOFTNESS = 0.81
_COUNT_SOFTNESS = 0.1


class Census(nn.Module):
    """Computes a penalty (N, 1, H, W) on the soft Hamming distance of census transforms.

    A `robust` one is UFlow's. Else it is ARFlow's, the mean over the window. `image` is the target,
    and gets no gradient.
    """

    def __init__(self, radius: int, robust: bool = True) -> None:
        super().__init__()
        self.radius = self.border = radius
        self.robust = robust

    def forward(self, image: Tensor, warped: Tensor) -> Tensor:
        hamming = _FusableHammingDistance if torch.compiler.is_compiling() else _HammingDistance
        distance = hamming.apply(_grey(image), _grey(warped), self.radius)
        return (distance + 0.01) ** 0.4 if self.robust else distance / (2 * self.radius + 1) ** 2


class _HammingDistance(torch.autograd.Function):
    """Computes the soft Hamming distance of two grey images, with a hand-written backward pass.

    It saves two maps for backward, where autograd would save several for each of 48 neighbours.
    A pixel's comparison with a neighbour equals the neighbour's with it, so half of the offsets
    are computed, and each counts at both ends.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, warped: Tensor, radius: int) -> Tensor:
        ctx.save_for_backward(image, warped)
        ctx.radius = radius
        both = torch.stack([image, warped])
        distance = torch.zeros_like(both[0])
        for here, there in _half_of_the_neighbours(radius, image):
            signs, _ = _soft_sign(both[there] - both[here])
            error = (signs[1] - signs[0]).square_()
            error /= error + _COUNT_SOFTNESS
            distance[here].add_(error)
            distance[there].add_(error)
        return distance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        both = torch.stack(ctx.saved_tensors)
        grad_distance, grad_warped = gradients[0], torch.zeros_like(both[0])
        for here, there in _half_of_the_neighbours(ctx.radius, grad_warped):
            signs, inverse_norms = _soft_sign(both[there] - both[here])
            gap = signs[1] - signs[0]
            slope = gap / (gap * gap).add_(_COUNT_SOFTNESS).square_()
            slope *= inverse_norms[1].pow_(3)
            slope *= grad_distance[here] + grad_distance[there]
            grad_warped[there].add_(slope)
            grad_warped[here].sub_(slope)
        return None, grad_warped * (2 * _COUNT_SOFTNESS * _SIGN_SOFTNESS), None


class _FusableHammingDistance(torch.autograd.Function):
    """Computes the same distance in a form that torch.compile can fuse.

    Each pixel reads all of its neighbours, and writes only to itself. That is twice the arithmetic,
    but each pass fuses into one loop.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, warped: Tensor, radius: int) -> Tensor:
        ctx.save_for_backward(image, warped)
        ctx.radius = radius
        distance = torch.zeros_like(warped)
        maps = image, warped, torch.ones_like(image)
        for image_there, warped_there, inside in _around(radius, *maps):
            warped_sign, _ = _soft_sign(warped_there - warped)
            image_sign, _ = _soft_sign(image_there - image)
            error = (warped_sign - image_sign).square()
            distance = distance + inside * error / (error + _COUNT_SOFTNESS)
        return distance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        image, warped = ctx.saved_tensors
        grad_distance, grad_warped = gradients[0], torch.zeros_like(warped)
        maps = image, warped, torch.ones_like(image), grad_distance
        for image_there, warped_there, inside, grad_there in _around(ctx.radius, *maps):
            sign, inverse_norm = _soft_sign(warped_there - warped)
            gap = sign - _soft_sign(image_there - image)[0]
            slope = gap / (gap * gap + _COUNT_SOFTNESS).square() * inverse_norm**3
            grad_warped = grad_warped - inside * slope * (grad_distance + grad_there)
        return None, grad_warped * (2 * _COUNT_SOFTNESS * _SIGN_SOFTNESS), None


def _around(radius: int, *maps: Tensor) -> list[tuple[Tensor, ...]]:
    """Return, for each offset but (0, 0), all of the maps shifted by it."""
    shifts = list(zip(*[neighbours(x, radius) for x in maps], strict=True))
    centre = len(shifts) // 2
    return shifts[:centre] + shifts[centre + 1 :]


def _grey(image: Tensor) -> Tensor:
    red, green, blue = image.split(1, dim=1)
    return 255 * (0.299 * red + 0.587 * green + 0.114 * blue)


def _soft_sign(difference: Tensor) -> tuple[Tensor, Tensor]:
    """Return d / √(0.81 + d²) and 1 / √(0.81 + d²). The first overwrites d in place."""
    inverse_norm = (difference * difference).add_(_SIGN_SOFTNESS).rsqrt_()
    return difference.mul_(inverse_norm), inverse_norm


def _half_of_the_neighbours(radius: int, image: Tensor) -> Iterator[tuple[Region, Region]]:
    """Yield, for half of the offsets, the pixels with such a neighbour, and the neighbours."""
    height, width = image.shape[-2:]
    reach_y, reach_x = min(radius, height - 1), min(radius, width - 1)
    for dy in range(reach_y + 1):
        for dx in range(-reach_x if dy else 1, reach_x + 1):
            left, right = max(0, -dx), max(0, dx)
            yield (
                (..., slice(0, height - dy), slice(left, width - right)),
                (..., slice(dy, height), slice(right, width - left)),
            )
