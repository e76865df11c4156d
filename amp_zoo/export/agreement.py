"""Decide whether an exported graph's results are those of the original."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

_FLOOR = 1e-3  # results that are all smaller than this are held to its tolerance


@dataclasses.dataclass(frozen=True)
class Limits:
    """How far an export may be from the original in fp32. Near ties fall either way.

    Attributes:
        tolerance: Of floats, as a fraction of the largest expected value.
        floats: The fraction of floats that may be past that, though none may be inf or NaN.
        pixels: The fraction of class ids, or of a mask's pixels, that may differ.
        detections: The fraction of detections that may differ, by ties in the ranking and in NMS.
    """

    tolerance: float
    floats: float
    pixels: float
    detections: float


IN_FP32 = Limits(tolerance=1e-3, floats=0, pixels=1e-3, detections=0.1)
IN_FP16 = Limits(tolerance=2e-2, floats=1e-2, pixels=2e-2, detections=0.25)


class Disagreement(Exception):
    """An exported graph gave another result than the original."""


def require_agreement(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], limits: Limits = IN_FP32
) -> None:
    """Raise a `Disagreement` unless one image's named outputs agree."""
    for name, values in actual.items():
        if not values.isfinite().all():
            raise Disagreement(f"its {name} is not finite")
    if expected.keys() >= {"boxes", "labels", "scores"}:
        _require_same_detections(actual, expected, limits)
        return
    for name, values in expected.items():
        if actual[name].shape != values.shape:
            raise Disagreement(
                f"its {name} is {list(actual[name].shape)}, not {list(values.shape)}"
            )
        if not values.numel():
            continue
        if values.is_floating_point():
            error, limit = (actual[name] - values).abs(), _limit(values, limits)
            if (~(error <= limit)).float().mean() > limits.floats:
                raise Disagreement(
                    f"its {name} is off by {error.max():.2g}, and {limit:.2g} is allowed"
                )
        elif (changed := (actual[name] != values).float().mean()) > limits.pixels:
            raise Disagreement(f"{changed:.1%} of its {name} differ")


def _limit(expected: Tensor, limits: Limits) -> float:
    return limits.tolerance * max(float(expected.abs().max()), _FLOOR)


def _require_same_detections(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], limits: Limits
) -> None:
    """Pair each detection with the nearest in box and score, and compare all its outputs."""
    count, matched = max(len(actual["boxes"]), len(expected["boxes"])), 0
    if len(actual["boxes"]) and len(expected["boxes"]):
        rows = [
            torch.column_stack([x["boxes"], x["scores"], x["labels"]]) for x in (expected, actual)
        ]
        nearest = (rows[0][:, None] - rows[1]).abs().sum(2).argmin(1)
        agrees = actual["labels"][nearest] == expected["labels"]
        for name, values in expected.items():
            if actual[name].shape[1:] != values.shape[1:]:
                raise Disagreement(f"its {name} have another shape")
            if values.is_floating_point():
                is_off = ~((actual[name][nearest] - values).abs() <= _limit(values, limits))
                # A mask's outermost pixels come and go as its box is rounded.
                allowed = limits.pixels if name == "masks" else limits.floats
                agrees &= is_off.reshape(len(values), -1).float().mean(1) <= allowed
        matched = int(agrees.sum())
    if count - matched > limits.detections * count:
        raise Disagreement(f"{count - matched} of {count} detections differ")
