"""Arithmetic on image sizes that stays valid for every size when `torch.export` traces it.

There the sides are symbols. An `if` on them would tie the graph to the branch that the example
took, and ONNX would do their float arithmetic in fp32. So these use integers, and no branches.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.precision.torch_private import assume


def is_symbolic(size: Sequence[int]) -> bool:
    """Return whether a size is being exported as a variable."""
    return any(isinstance(side, torch.SymInt) for side in size)


def larger(first: int, second: int) -> int:
    """Return the larger of two sides. torch 2.11 cannot compile `sym_max` of plain integers."""
    if is_symbolic([first, second]):
        return cast(int, torch.sym_max(first, second))
    return max(first, second)


def smaller(first: int, second: int) -> int:
    """Return the smaller of two sides."""
    if is_symbolic([first, second]):
        return cast(int, torch.sym_min(first, second))
    return min(first, second)


def is_same_size(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two sizes are certain to be equal, so that resizing can be skipped."""
    return not is_symbolic([*first, *second]) and tuple(first) == tuple(second)


def round_up(side: int, stride: int) -> int:
    """Return the first multiple of `stride` that is at least `side`."""
    return (side + stride - 1) // stride * stride


def pad_to_multiple(images: Tensor, multiple: int, smallest: int = 1) -> Tensor:
    """Repeat the last row and column of (N, C, H, W), up to multiples of at least `smallest`."""
    height, width = images.shape[-2:]
    rows, columns = (round_up(side, multiple) for side in (height, width))
    if smallest > multiple:
        rows, columns = larger(rows, smallest), larger(columns, smallest)
    return F.pad(images, [0, columns - width, 0, rows - height], "replicate")


def as_new_symbol(value: int, smallest: int = 1) -> int:
    """Return `value`, but make the exporter forget the formula that it came from.

    Else it simplifies that formula anew for every layer, which takes many minutes.
    """
    # torch 2.11 cannot trace a convolution on such a symbol, so older versions take the slow way.
    if not is_symbolic([value]) or torch.__version__ < "2.14":
        return value
    symbol = cast(int, torch.full((), value, dtype=torch.int64).item())
    assume(symbol >= smallest)
    return symbol


def scale_side(side: int, numerator: int, denominator: int) -> int:
    """Return `round(side * numerator / denominator)`. As in Python, a half goes to the even."""
    twice, period = 2 * side * numerator, 4 * denominator
    # The first term steps up at 1.5, 3.5 and so on, and the second just after 0.5, 2.5 and so on.
    return (twice + denominator) // period + (twice + 3 * denominator - 1) // period


def fit_long_side(size: Sequence[int], long_side: int) -> list[int]:
    """Scale a height and a width, in proportion, until the longer is `long_side`."""
    longest = larger(*size)
    return [larger(1, scale_side(side, long_side, longest)) for side in size]


def resize_antialiased(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize float images (N, C, H, W) as `data.images.resize` does."""
    return F.interpolate(images, list(size), mode="bilinear", antialias=True)
