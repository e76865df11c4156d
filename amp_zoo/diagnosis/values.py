"""What half precision does to the values of one op's result, in words."""

import torch
from torch import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    names = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
    return names.get(dtype, str(dtype).removeprefix("torch."))


def rounded_in_any_range(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the precision of `dtype`, but keep the range of fp32."""
    exact = values.cpu()  # not every device has frexp, and MPS has no float64 to do this in
    mantissa, _ = torch.frexp(exact)
    power_of_two = (exact / (2 * mantissa)).nan_to_num(1.0)  # 0 / 0 and inf / inf stay as they are
    rounded = 2 * mantissa.to(dtype).to(exact.dtype) * power_of_two
    return rounded.to(values.device)


def describe(exact: Tensor, dtype: torch.dtype, is_about_range: bool) -> tuple[str, str]:
    """Return the kind of the damage to `exact` (N,), and a phrase that follows the op's name."""
    limits, name = torch.finfo(dtype), dtype_name(dtype)
    exact = exact[exact.isfinite()]
    rounded = exact.to(dtype).float()

    def count(affected: Tensor) -> str:
        return f"{int(affected.sum())} of {len(exact)} values"

    if is_about_range and (large := rounded.isinf()).any():
        peak = float(exact.abs().max())
        return "overflow", f"reaches {peak:.3g}, past {name}'s {limits.max:g} ({count(large)})"
    if is_about_range and (small := (exact.abs() < limits.tiny) & (exact != rounded)).any():
        vanished = small & (rounded == 0)
        affected, fate = (vanished, "become 0") if vanished.any() else (small, "lose their digits")
        typical = float(exact[affected].abs().median())
        return (
            "underflow",
            f"gives values near {typical:.3g}, which {fate} in {name} ({count(affected)})",
        )
    gaps = (rounded - exact).abs().nan_to_num(0, 0, 0)
    if not gaps.any():
        return "rounding", f"takes {name} inputs"
    # A value that was just short of 1 is seldom the farthest off, but often the fatal one.
    saturated = (rounded.abs() == 1) & (gaps > 0)
    is_bounded = saturated.any() and exact.abs().max() <= 1
    worst = int((gaps * saturated if is_bounded else gaps).argmax())
    return (
        "rounding",
        f"gives {float(exact[worst]):.7g}, which {name} rounds to {float(rounded[worst]):.7g}",
    )
