"""Decide whether an exported graph's results are those of the original."""

from collections.abc import Mapping

import torch
from torch import Tensor

TOLERANCE = 1e-3  # of floats, as a fraction of the largest expected value
CHANGED_PIXELS = 1e-3  # the fraction of class ids that may differ, as near ties fall either way
CHANGED_DETECTIONS = 0.1  # likewise, for near ties in the ranking and in NMS
_FLOOR = 1e-3  # results that are all smaller than this are held to its tolerance


class Disagreement(Exception):
    """An exported graph gave another result than the original."""


def require_agreement(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise a `Disagreement` unless one image's named outputs agree."""
    if expected.keys() >= {"boxes", "labels", "scores"}:
        _require_same_detections(actual, expected)
        return
    for name, values in expected.items():
        if actual[name].shape != values.shape:
            raise Disagreement(
                f"its {name} is {list(actual[name].shape)}, not {list(values.shape)}"
            )
        if not values.numel():
            continue
        if values.is_floating_point():
            error, limit = (actual[name] - values).abs().max(), _limit(values)
            if not error <= limit:
                raise Disagreement(f"its {name} is off by {error:.2g}, and {limit:.2g} is allowed")
        elif (changed := (actual[name] != values).float().mean()) > CHANGED_PIXELS:
            raise Disagreement(f"{changed:.1%} of its {name} differ")


def _limit(expected: Tensor) -> float:
    return TOLERANCE * max(float(expected.abs().max()), _FLOOR)


def _require_same_detections(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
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
                is_off = ~((actual[name][nearest] - values).abs() <= _limit(values))
                # A mask's outermost pixels come and go as its box is rounded.
                allowed = CHANGED_PIXELS if name == "masks" else 0
                agrees &= is_off.reshape(len(values), -1).float().mean(1) <= allowed
        matched = int(agrees.sum())
    if count - matched > CHANGED_DETECTIONS * count:
        raise Disagreement(f"{count - matched} of {count} detections differ")
