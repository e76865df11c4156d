"""Derive from the keypoints' names their flip pairs, and their sigmas for scoring."""

import logging
import re
from collections.abc import Iterator, Sequence

from amp_zoo.errors import UserError, first_few

log = logging.getLogger(__name__)

# COCO's spread of human labellers, relative to the object's size.
_PERSON_SIGMAS = {"nose": 0.026} | {
    f"{side}_{joint}": sigma
    for joint, sigma in {
        "eye": 0.025,
        "ear": 0.035,
        "shoulder": 0.079,
        "elbow": 0.072,
        "wrist": 0.062,
        "hip": 0.107,
        "knee": 0.087,
        "ankle": 0.089,
    }.items()
    for side in ("left", "right")
}
_UNIFORM_SIGMA = 0.05
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SURE_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])", re.IGNORECASE)
# The words, or a letter that starts or ends a word: l_eye, lknee, eye.l, forelegL1.
_SIDE = re.compile(r"(?i:left|right)|[LR]|(?<![a-zA-Z])[lr]|[lr](?![a-zA-Z])")


def flip_order(names: Sequence[str], flip: bool | None) -> list[int] | None:
    """Return `mirror_order` if `data.flip` allows flips, or else None.

    Null allows them only if a name has a side. `ear1` and `ear2` would be flipped without a swap.
    """
    if not names:
        return None if flip is False else []
    if flip is None:
        lowered = {name.lower() for name in names}
        flip = any(twin in lowered for name in names for twin in _twins(name))
        if not flip:
            log.info("Images are not flipped: no two keypoints are named as left and right.")
    return mirror_order(names) if flip else None


def mirror_order(names: Sequence[str]) -> list[int] | None:
    """Return the index that each keypoint takes in a flip, or None if a side has no partner."""
    lowered = [name.lower() for name in names]
    order = [
        next((lowered.index(twin) for twin in _twins(name) if twin in lowered), index)
        for index, name in enumerate(names)
    ]
    unpaired = [
        name
        for index, name in enumerate(lowered)
        if order[order[index]] != index or (order[index] == index and _SURE_SIDE.search(name))
    ]
    if unpaired:
        log.warning("Images are not flipped: no mirror partner for %s.", first_few(unpaired))
        return None
    pairs = [f"{names[a]}/{names[b]}" for a, b in enumerate(order) if a < b]
    if pairs:
        log.info("A flip swaps %s.", first_few(pairs, 3))
    else:
        log.warning(
            "No keypoint names a side, so a flip swaps none. If some should: data.flip=false."
        )
    return order


def _twins(name: str) -> Iterator[str]:
    """Yield possible partners' names: with all side words swapped, then with each side alone."""
    if _SURE_SIDE.search(name):
        yield _SURE_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower()
    for side in _SIDE.finditer(name):
        yield (name[: side.start()] + _OTHER_SIDE[side[0].lower()] + name[side.end() :]).lower()


def oks_sigmas(names: Sequence[str], configured: Sequence[float] | None) -> list[float]:
    """Return each keypoint's sigma for the object keypoint similarity (OKS), on which AP rests."""
    if configured is not None:
        if len(configured) != len(names):
            raise UserError(
                f"data.kpt_oks_sigmas has {len(configured)} values for {len(names)} keypoints."
            )
        return list(configured)
    if all(name in _PERSON_SIGMAS for name in names):
        return [_PERSON_SIGMAS[name] for name in names]
    return [_UNIFORM_SIGMA] * len(names)


def warn_if_no_standard_sigmas(names: Sequence[str]) -> None:
    if not all(name in _PERSON_SIGMAS for name in names):
        log.warning(
            "These keypoints have no standard sigmas, so AP uses %g for each. Set "
            "data.kpt_oks_sigmas.",
            _UNIFORM_SIGMA,
        )
