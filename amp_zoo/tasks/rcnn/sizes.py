"""Fit the image size, the anchors and the number of detections to the training annotations."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from amp_zoo.networks.any_size import round_up
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.scenes import Boxes, Head

log = logging.getLogger(__name__)

# An object's side is the square root of its box's area, in the pixels that the network sees.
_SMALL_OBJECT_SIDE = 24  # three quarters of the objects should be larger
_POSED_OBJECT_SIDE = 56  # the keypoint head pools 14 cells, from features 4 px apart
_SMALLEST_ANCHOR = 8  # twice the finest stride
_LARGEST_SHORT_SIDE = 800  # that of the reference recipes
_ASPECT_RATIOS = (1.75, 4.0)  # the bounds of `max_side` over the short side
_MOST_DETECTIONS = 1000
_PROPOSALS_PER_DETECTION = 3


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The values of the keys that null leaves to the data. The defaults suit large objects."""

    short_sides: tuple[int, ...] = (256,)
    test_short_side: int = 256
    max_side: int = 448
    anchor_sizes: tuple[int, ...] = (24, 48, 96, 192, 384)
    detections: int = 30
    proposals_before_nms: int = 300
    proposals_after_nms: int = 100
    max_tracks: int = 0  # in a video; 0 is any number

    @classmethod
    def of(cls, config: RcnnConfig, fitted: Mapping[str, Any]) -> Self:
        """Take each value from the config, or else from `fitted`, or else its default."""
        given = given_sizes(config)
        values = {**fitted, **given}
        if "max_side" not in given:  # it must not undo a short side that the user has raised
            side = max([*given.get("short_sides", ()), given.get("test_short_side", 0)])
            values["max_side"] = max(values.get("max_side", 0), _long_side(side))
        values |= {name: tuple(x) for name, x in values.items() if isinstance(x, list)}
        return cls(**values)


def given_sizes(config: RcnnConfig) -> dict[str, Any]:
    """Return the fields of `Sizes` that the config sets."""
    data, model = config.data, config.model
    values = {
        "short_sides": data.short_sides,
        "test_short_side": data.test_short_side,
        "max_side": data.max_side,
        "anchor_sizes": model.anchor_sizes,
        "detections": model.detections,
        "proposals_before_nms": model.test_proposals.before_nms,
        "proposals_after_nms": model.test_proposals.after_nms,
        "max_tracks": config.max_tracks,
    }
    return {name: value for name, value in values.items() if value is not None}


def fit_sizes(boxes: Boxes, head: Head, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for each field of `Sizes` that is not `given`, and log the choice."""
    values = dict(given)
    heights, widths = boxes.image_sizes.T
    short, long = np.minimum(heights, widths), np.maximum(heights, widths)
    sides = np.sqrt(boxes.sizes.prod(axis=1))

    if "short_sides" in given:
        side = max(given["short_sides"])
    else:
        side = given.get("test_short_side") or _short_side(sides / short, short, head)
    values.setdefault("short_sides", [side])
    values.setdefault("test_short_side", side)
    largest = max(side, values["test_short_side"])
    values.setdefault("max_side", _long_side(largest, float(np.median(long / short))))

    sides = sides * np.minimum(side / short, values["max_side"] / long)
    values.setdefault("anchor_sizes", _anchor_sizes(sides))
    # With room for false detections, which would else push true ones out of the fullest image.
    wanted = min(math.ceil(1.5 * boxes.most_in_an_image), _MOST_DETECTIONS)
    values.setdefault("detections", max(Sizes.detections, wanted))
    proposals = max(Sizes.proposals_after_nms, _PROPOSALS_PER_DETECTION * values["detections"])
    values.setdefault("proposals_after_nms", proposals)
    values.setdefault("proposals_before_nms", 3 * proposals)

    fitted = {name: value for name, value in values.items() if name not in given}
    if fitted:
        _report(Sizes(**values), float(np.median(sides)), boxes.most_in_an_image)
    return fitted


def _short_side(fractions: np.ndarray, short_sides: np.ndarray, head: Head) -> int:
    """Return a short side at which objects of these fractions of it are large enough."""
    wanted = _SMALL_OBJECT_SIDE / np.quantile(fractions, 0.25)
    if head == "keypoint":
        wanted = max(wanted, _POSED_OBJECT_SIDE / np.median(fractions))
    limit = min(_LARGEST_SHORT_SIDE, np.median(short_sides))  # enlarging adds no detail
    return max(Sizes.test_short_side, round_up(math.ceil(min(wanted, limit)), 32))


def _long_side(short_side: int, aspect_ratio: float = 1.0) -> int:
    return max(Sizes.max_side, math.ceil(short_side * np.clip(aspect_ratio, *_ASPECT_RATIOS)))


def _anchor_sizes(sides: np.ndarray) -> list[int]:
    """Return one size for each level of the pyramid, to span all but the most extreme objects."""
    small, large = np.quantile(sides, [0.05, 0.95])
    first = round(np.clip(small, _SMALLEST_ANCHOR, Sizes.anchor_sizes[0]))
    return [round(x) for x in np.geomspace(first, max(16 * first, large), 5)]


def _report(sizes: Sizes, median_side: float, most_objects: int) -> None:
    log.info(
        "Fitted to the labels: short side %d px (long side up to %d), anchors %s, up to %d "
        "detections. The median object is then %.0f px across, and an image has up to %d.",
        *(sizes.test_short_side, sizes.max_side, list(sizes.anchor_sizes), sizes.detections),
        *(median_side, most_objects),
    )
    if median_side < _SMALLEST_ANCHOR:
        log.warning(
            "Most objects are too small to be found. Raise data.short_sides, or cut the images "
            "into tiles."
        )
