"""Make half sums into an index round where CUDA's do.

CUDA's `scatter_add` adds each value to the half output with an atomic, which rounds every time. So
a sum of ones stops at 2048 in fp16 and at 256 in bf16, in any order. The CPU's sums in fp32. For
`index_put` with short rows, it is the other way round.

The CPU's `index_add` either rounds every time or calls `scatter_add_`, so it needs no kernel. Nor
do the backward passes of `gather` and `index_select`, which call those two.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.tensors import HALF_DTYPES

_SCATTERS = """
    scatter_add scatter_add_ scatter_add.out scatter.reduce scatter_.reduce scatter.reduce_out
    scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out
"""
_WARP_SIZE = 32  # CUDA's `index_put` sums rows up to this long in fp32


def cpu_kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the name of each op, and its CPU kernel, which takes the dispatch keys first."""
    for name in (f"aten::{x}" for x in _SCATTERS.split()):
        yield name, _scatter_kernel(name)
    yield "aten::_index_put_impl_", _index_put_kernel("aten::_index_put_impl_")


def _scatter_kernel(name: str) -> Callable[..., Any]:
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(
        keyset: Any, x: Tensor, dim: int, index: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        reduce = args[0] if args else kwargs.get("reduce", "sum")
        is_half_sum = x.dtype in HALF_DTYPES and reduce in ("add", "sum", "mean") and index.numel()
        # With deterministic algorithms, CUDA uses no atomics.
        if not is_half_sum or torch.are_deterministic_algorithms_enabled():
            return stock.call_boxed(keyset, x, dim, index, values, *args, **kwargs)
        total = x.clone(memory_format=torch.contiguous_format)
        # The stock kernel checks the arguments, and makes or finds the tensor to write to.
        result = stock.call_boxed(keyset, x, dim, index, values, *args, **kwargs)
        places, includes_self = _flat_places(total, dim, index), kwargs.get("include_self", True)
        if not includes_self:
            total.view(-1).index_fill_(0, places.flatten(), 0)
        used = torch.atleast_1d(values)[tuple(map(slice, places.shape))]
        total.put_(places, used, accumulate=True)  # which rounds after each addition
        if reduce == "mean":  # the count is half too
            count = torch.full_like(total, int(includes_self))
            count.put_(places, torch.ones_like(used), accumulate=True)
            total /= count.clamp_(min=1)
        return result.copy_(total)

    return kernel


def _flat_places(target: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return where in the flattened, contiguous `target` a scatter puts each value."""
    target, index = torch.atleast_1d(target, index)
    places = index.long() * target.stride(dim)
    for other in range(index.dim()):
        if other != dim % index.dim():
            offsets = torch.arange(index.shape[other], device="cpu") * target.stride(other)
            places += offsets.view(-1, *[1] * (index.dim() - other - 1))
    return places


def _index_put_kernel(name: str) -> Callable[..., Any]:
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, x: Tensor, indices: Any, values: Tensor, *options: bool) -> Tensor:
        accumulates = bool(options) and options[0]
        is_half_sum = accumulates and x.dtype in HALF_DTYPES and values.dtype == x.dtype
        if not is_half_sum or _row_length(x, indices) > _WARP_SIZE:
            return stock.call_boxed(keyset, x, indices, values, *options)
        return x.copy_(stock.call_boxed(keyset, x.float(), indices, values.float(), *options))

    return kernel


def _row_length(x: Tensor, indices: Sequence[Tensor | None]) -> int:
    """Return how many adjacent values of `x` each index selects, as CUDA lays them out."""
    is_indexed: list[bool] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        is_indexed += [index is not None] * (index.dim() if index is not None and is_mask else 1)
    dims = [dim for dim, flag in enumerate(is_indexed) if flag]
    if dims and dims[-1] - dims[0] + 1 == len(dims):
        return math.prod(x.shape[dims[-1] + 1 :])
    # Indexed dimensions that are apart are first moved to the front.
    return math.prod(size for dim, size in enumerate(x.shape) if dim not in dims)
