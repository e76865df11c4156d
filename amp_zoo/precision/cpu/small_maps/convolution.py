"""Convolutions of few pixels with many weights, as one matmul (im2col).

oneDNN copies the weights into a layout of its own at every call, and their gradient back. In a
ResNet's last stages, on small crops, that takes several times as long as the arithmetic. A
channels-last weight already is the matrix that a matmul needs.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST_WEIGHTS = 2**18
_MOST_PIXELS = 128  # of the output, in the whole batch


def is_large_matrix(weight: Tensor) -> bool:
    return (
        weight.numel() >= _FEWEST_WEIGHTS
        and weight.dim() == 4
        and weight.is_contiguous(memory_format=torch.channels_last)
    )


def _suits(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    stride, padding, dilation, transposed, _, groups = geometry
    return (
        is_large_matrix(weight)
        and (x.dtype, x.dim(), x.shape[1]) == (torch.float32, 4, weight.shape[1])
        and (weight.dtype, list(dilation), transposed, groups) == (torch.float32, [1, 1], False, 1)
        and len(stride) == len(padding) == 2
        and all(x.shape[2 + n] + 2 * padding[n] >= weight.shape[2 + n] for n in (0, 1))
        and 0 < x[:, 0].numel() <= _MOST_PIXELS * math.prod(stride)
    )


def _patches(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """Return (N, h, w, kernel height × kernel width × C)."""
    padded = F.pad(x.permute(0, 2, 3, 1), [0, 0, padding[1], padding[1], padding[0], padding[0]])
    windows = padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    return windows.permute(0, 1, 2, 4, 5, 3).flatten(3)


def _matrix(weight: Tensor) -> Tensor:
    return weight.permute(0, 2, 3, 1).flatten(1)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor | None:
    if not _suits(x, weight, geometry):
        return None
    patches = _patches(x, weight, *geometry[:2])
    result = _empty(len(x), len(weight), *patches.shape[1:3])
    torch.mm(patches.flatten(0, 2), _matrix(weight).T, out=_rows(result))
    return result if bias is None else result.add_(bias[:, None, None])


def backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    *geometry, (wants_input, wants_weight, wants_bias) = rest
    if not _suits(x, weight, geometry):
        return None
    rows, (stride, padding) = _rows(gradient), geometry[:2]
    of_input = of_weight = None
    if wants_weight:
        of_weight = torch.empty_like(weight)
        torch.mm(rows.T, _patches(x, weight, stride, padding).flatten(0, 2), out=_matrix(of_weight))
    if wants_input:
        (height, width), kernel = gradient.shape[2:], weight.shape[2:]
        contributions = (rows @ _matrix(weight)).view(len(x), height, width, *kernel, -1)
        padded = _empty(*x.shape[:2], x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1])
        sums = padded.zero_().permute(0, 2, 3, 1)
        for y, z in itertools.product(*map(range, kernel)):
            sums[:, y :: stride[0], z :: stride[1]][:, :height, :width].add_(
                contributions[:, :, :, y, z]
            )
        inner = padded.narrow(2, padding[0], x.shape[2]).narrow(3, padding[1], x.shape[3])
        of_input = _empty(*x.shape).copy_(inner)
    return of_input, of_weight, rows.sum(0) if wants_bias else None


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def _rows(maps: Tensor) -> Tensor:
    """(N, C, h, w) as (N × h × w, C)."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)
