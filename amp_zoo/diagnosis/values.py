"""Measure tensors, and describe what half precision does to their values."""

import math

import torch
from torch import Tensor

MASKED = -6e4  # masks are filled with -inf, -1e9, or the lowest number of either dtype


def dtype_name(dtype: torch.dtype) -> str:
    names = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
    return names.get(dtype, str(dtype).removeprefix("torch."))


def norm(tensor: Tensor) -> float:
    """Return the Euclidean norm, also of values like 1e-30, whose squares fp32 cannot hold."""
    if tensor.element_size() < 4:
        tensor = tensor.float()
    size = float(torch.linalg.vector_norm(tensor))
    if 1e-12 < size < math.inf or not tensor.numel():
        return size
    peak = float(tensor.abs().max())
    return peak * float(torch.linalg.vector_norm(tensor / peak)) if 0 < peak < math.inf else peak


def ratio(gap: float, size: float) -> float:
    """Return |gap| / size, where no gap is no error even at a size of 0."""
    return abs(gap) / size if size else math.inf if gap else 0.0


def rounded_in_any_range(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the precision of `dtype`, but keep the range of fp32."""
    exact = values.cpu()  # not every device has frexp, and MPS has no float64 to do this in
    mantissa, _ = torch.frexp(exact)
    power_of_two = (exact / (2 * mantissa)).nan_to_num(1.0)  # 0 / 0 and inf / inf stay as they are
    return (2 * mantissa.to(dtype).to(exact.dtype) * power_of_two).to(values.device)


def describe_range(exact: Tensor, dtype: torch.dtype) -> tuple[str, str] | None:
    """Describe the overflow or underflow of `exact` (N,) in `dtype`, if there is one.

    Returns the kind, and a phrase that follows the op's name.
    """
    limits, name = torch.finfo(dtype), dtype_name(dtype)
    exact = exact[exact.isfinite()]
    rounded = exact.to(dtype).float()

    def count(affected: Tensor) -> str:
        return f"{int(affected.sum())} of {len(exact)} values"

    if (large := rounded.isinf()).any():
        peak = float(exact[exact.abs().argmax()])
        return "overflow", f"reaches {peak:.3g}, past {name}'s {limits.max:g} ({count(large)})"
    if (small := (exact.abs() < limits.tiny) & (exact != rounded)).any():
        vanished = small & (rounded == 0)
        affected, fate = (vanished, "become 0") if vanished.any() else (small, "lose their digits")
        typical = float(exact[affected].abs().median())
        phrase = f"gives values near {typical:.3g}, which {fate} in {name} ({count(affected)})"
        return "underflow", phrase
    return None


def describe_rounding(exact: Tensor, dtype: torch.dtype) -> str:
    """Describe the worst rounding of `exact` (N,), as a phrase that follows the op's name."""
    exact = exact[exact.isfinite() & (exact > MASKED)]
    rounded = exact.to(dtype).float()
    gaps = (rounded - exact).abs().nan_to_num(0, 0, 0)
    if not gaps.any():
        return f"takes {dtype_name(dtype)} inputs"
    # A value that was just short of 1 is seldom the farthest off, but often the fatal one.
    saturated = (rounded.abs() == 1) & (gaps > 0)
    is_bounded = saturated.any() and exact.abs().max() <= 1
    worst = int((gaps * saturated if is_bounded else gaps).argmax())
    before, after = float(exact[worst]), float(rounded[worst])
    return f"gives {before:.7g}, which {dtype_name(dtype)} rounds to {after:.7g}"


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN and no +inf. Masks are filled with -inf on purpose."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    return float(tensor.detach().max()) < math.inf
