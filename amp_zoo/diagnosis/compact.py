"""Keep a tensor on the host in few bytes: all of its values packed, or a sample of them."""

import math

import torch
from torch import Tensor

_SAMPLE_SIZE = 4096  # which gives an error's size to within a few percent
_MASKED = -6e4  # masks are filled with -inf, or with the lowest number of either dtype


class Packed:
    """A tensor's values on the host, as bits or small integers if they are no more than that."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self._dtype = tensor.shape, tensor.dtype
        narrow = _narrowed(tensor)
        self._is_bits = narrow.dtype == torch.bool
        self._stored = (_to_bits(narrow) if self._is_bits else narrow).to("cpu", copy=True)

    def unpack(self, device: torch.device) -> Tensor:
        """Return the values, with their shape and dtype. The caller must not change them."""
        values = self._stored.to(device)
        if self._is_bits:
            values = (values & _bit_masks(device)).bool().flatten()[: self.shape.numel()]
        return values.to(self._dtype).reshape(self.shape)


def are_whole_numbers(values: Tensor) -> bool:
    head = _evenly_spaced(values, 16)  # which nearly always settles it
    return torch.equal(head, head.round()) and torch.equal(values, values.round())


def _narrowed(values: Tensor) -> Tensor:
    """Return the same values in the smallest dtype that holds them."""
    is_float = values.is_floating_point()
    is_signed_integer = values.dtype in (torch.int16, torch.int32, torch.int64)
    if not values.numel() or not (are_whole_numbers(values) if is_float else is_signed_integer):
        return values
    lowest, highest = (x.item() for x in torch.aminmax(values))
    if lowest >= 0 and highest <= 1:
        return values.bool()
    for dtype in (torch.int8, torch.int16, torch.int32):
        limits = torch.iinfo(dtype)
        if limits.min <= lowest and highest <= limits.max and dtype.itemsize < values.itemsize:
            return values.to(dtype)
    return values


def _to_bits(flags: Tensor) -> Tensor:
    """Pack 8 flags into each byte. They are an eighth of the tensor apart, which vectorises."""
    rows = flags.new_zeros(8, math.ceil(flags.numel() / 8), dtype=torch.uint8)
    rows.view(-1)[: flags.numel()].view(flags.shape).copy_(flags)
    return rows.mul_(_bit_masks(flags.device)).sum(0, dtype=torch.uint8)


def _bit_masks(device: torch.device) -> Tensor:
    return torch.tensor([[1 << bit] for bit in range(8)], dtype=torch.uint8, device=device)


class Sample:
    """Enough of a float tensor to tell how far another is from it. A small one is kept whole.

    A few ruined values would slip past a sample, so it also has the whole tensor's norm, and its
    count of infinities. All kinds of masks count as equal.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._count = tensor.numel()
        values = tensor.float().clamp(min=_MASKED)
        self._values = _evenly_spaced(values, _SAMPLE_SIZE).cpu()
        self._norm, self._infinities = _norm(values), 0
        if self._norm == math.inf:
            self._infinities = int(values.isinf().sum())
            self._norm = _norm(values.nan_to_num_(posinf=0))

    def relative_error(self, exact: "Sample") -> float:
        """Estimate the norm of the difference from `exact`, over the norm of `exact`."""
        in_sample, at_least = self._gaps(exact)
        size = _norm(exact._values.nan_to_num(0, 0, 0))
        return max(_ratio(at_least, exact._norm), _ratio(in_sample, size))

    def absolute_error(self, exact: "Sample") -> float:
        """Estimate the root mean square of the difference from `exact`."""
        in_sample, at_least = self._gaps(exact)
        return max(
            _ratio(at_least, math.sqrt(self._count)),
            _ratio(in_sample, math.sqrt(len(self._values))),
        )

    def _gaps(self, exact: "Sample") -> tuple[float, float]:
        """Return the difference's norm in the sample, and a lower bound for the whole tensor's."""
        own, theirs = self._values, exact._values
        in_sample = _norm((own - theirs).where(own != theirs, 0))
        has_same_infinities = self._infinities == exact._infinities
        return in_sample, abs(self._norm - exact._norm) if has_same_infinities else math.inf


def _evenly_spaced(values: Tensor, count: int) -> Tensor:
    """Return a copy of `count` values from all over the tensor, or of all if it has no more."""
    total = values.numel()
    step = math.ceil(total / count)
    while total > count and math.gcd(step, total) > 1:  # or it might meet one column alone
        step += 1
    return values.take(torch.arange(min(count, total), device=values.device) * step % max(total, 1))


def _norm(values: Tensor) -> float:
    return math.sqrt(values.square().sum())  # on a CPU, `norm` is inexact for large tensors


def _ratio(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0
