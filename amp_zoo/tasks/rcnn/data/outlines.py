"""Collect, check and hold the polygons and run lengths of a COCO file.

They are checked in full before pycocotools sees them, since it trusts its input.
"""

import dataclasses
import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from amp_zoo.data.broken_files import CHECKED_AT_THE_START
from amp_zoo.tasks.rcnn.data.packed import Decimals, Texts
from amp_zoo.tasks.rcnn.data.scenes import Rle

Outline = list[list[float]] | Rle
Box = Sequence[float]  # x, y, width and height

_LONGEST_OUTLINE = 10**7  # pixels; pycocotools allocates for each
_MEASURED_AT_ONCE = 20_000  # polygons


class Unusable(Exception):
    """An annotation that is left out, with the reason."""


@dataclasses.dataclass(frozen=True)
class Outlines:
    """All outlines of a file. Sets of polygons are numbered from 0, and masks from −1 down."""

    coordinates: Decimals
    polygon_starts: np.ndarray  # in the coordinates
    outline_starts: np.ndarray  # in the polygons
    masks: Texts  # compressed run lengths

    def get(self, number: int, size: tuple[int, int]) -> Outline:
        if number < 0:
            return _checked_mask(self.masks[~number], size)
        first, stop = self.outline_starts[number : number + 2]
        starts = self.polygon_starts
        return [self.coordinates.between(starts[x], starts[x + 1]) for x in range(first, stop)]


class OutlineCollector:
    """Takes polygons out of the JSON while it is parsed, so that they never pile up as floats."""

    def __init__(self) -> None:
        self.short_polygons = 0  # left out of outlines that have others
        self._coordinates = array("d")
        self._polygon_starts, self._outline_starts = array("q", [0]), array("q", [0])
        self._masks: list[str] = []

    def take(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Replace an entry's polygons by a tuple with their number. It is json's `object_hook`."""
        polygons = entry.get("segmentation")
        if polygons and type(polygons) is list:
            try:
                entry["segmentation"] = self._add(polygons)
            except (OverflowError, TypeError, ValueError) as error:
                entry["segmentation"] = error  # raised once the annotation's place is known
                del self._polygon_starts[self._outline_starts[-1] + 1 :]
                del self._coordinates[self._polygon_starts[-1] :]
        return entry

    def _add(self, polygons: list[Any]) -> tuple[int, int] | None:
        if type(polygons[0]) is not list:  # one polygon, without its list
            polygons = [polygons]
        coordinates, starts, short = self._coordinates, self._polygon_starts, 0
        for polygon in polygons:
            if len(polygon) < 6:
                short += 1
                continue
            if len(polygon) % 2:
                raise ValueError("a polygon has an odd number of values")
            try:
                coordinates.fromlist(polygon)
            except TypeError:  # numbers in quotes
                coordinates.fromlist(list(map(float, polygon)))
            starts.append(len(coordinates))
        if short == len(polygons):
            return None
        self._outline_starts.append(len(starts) - 1)
        return len(self._outline_starts) - 2, short

    def measure(self) -> None:
        """Find each outline's bounds, length and thickness, once the file is parsed."""
        coordinates, starts = np.asarray(self._coordinates), np.asarray(self._polygon_starts)
        lengths, areas = np.zeros((2, len(starts) - 1))
        lows, highs = np.zeros((2, len(lengths), 2))
        with np.errstate(invalid="ignore", over="ignore"):
            for first in range(0, len(lengths), _MEASURED_AT_ONCE):
                some = slice(first, first + _MEASURED_AT_ONCE)
                bounds = starts[first : first + _MEASURED_AT_ONCE + 1]
                points = coordinates[bounds[0] : bounds[-1]].reshape(-1, 2)
                corners = (bounds - bounds[0]) // 2
                before = np.roll(points, 1, axis=0)
                before[corners[:-1]] = points[corners[1:] - 1]  # each polygon is closed
                lows[some] = np.minimum.reduceat(points, corners[:-1])
                highs[some] = np.maximum.reduceat(points, corners[:-1])
                lengths[some] = np.add.reduceat(np.abs(points - before).ravel(), 2 * corners[:-1])
                crossed = before[:, 0] * points[:, 1] - before[:, 1] * points[:, 0]
                areas[some] = np.abs(np.add.reduceat(crossed, corners[:-1])) / 2
            firsts = np.asarray(self._outline_starts)[:-1]
            extents = [np.minimum.reduceat(lows, firsts), np.maximum.reduceat(highs, firsts)]
            # As memoryviews, which give single floats faster than arrays do.
            self._bounds = np.hstack(extents).ravel().data  # left, top, right, bottom
            self._reaches = np.abs(extents).max(axis=(0, 2)).data
            self._lengths = np.add.reduceat(lengths, firsts).data
            # A shape whose area exceeds its circumference covers the centre of some pixel.
            self._is_thick = np.logical_or.reduceat(areas > lengths, firsts).data

    def check(self, segmentation: Any, size: tuple[int, int]) -> int:
        """Check an annotation's outline against its image, and return the outline's number."""
        if type(segmentation) is tuple:
            number, short = segmentation
            if not self._reaches[number] <= 100 * max(size):
                is_finite = math.isfinite(self._reaches[number])
                raise ValueError(
                    "a polygon lies far outside the image"
                    if is_finite
                    else "a coordinate is not finite"
                )
            if self._lengths[number] > _LONGEST_OUTLINE:
                raise ValueError(f"its outline is longer than {_LONGEST_OUTLINE:,} pixels")
            self.short_polygons += short
            return number
        if isinstance(segmentation, Exception):
            raise segmentation
        if not segmentation:
            raise Unusable("no polygon of three points or more")
        if tuple(map(int, segmentation["size"])) != size:
            raise ValueError(f"its mask is {segmentation['size']}, and its image {list(size)}")
        counts = segmentation["counts"]
        # Unpacking text is slow, so of very many masks the later ones are checked when read.
        if not isinstance(counts, str) or len(self._masks) < CHECKED_AT_THE_START:
            counts = _checked_mask(counts, size)["counts"].decode()
        self._masks.append(counts)
        return -len(self._masks)

    def box(self, number: int, size: tuple[int, int]) -> list[float]:
        """Return the box around a checked outline."""
        return coco_mask.toBbox(self._mask(number, size)).tolist()

    def misses(self, number: int, size: tuple[int, int], box: Box) -> bool:
        """Return whether a checked outline is known to have no pixel inside its box."""
        if ~number >= CHECKED_AT_THE_START:
            return False
        if number >= 0 and self._is_thick[number]:  # drawing each polygon would take minutes
            left, top, right, bottom = self._bounds[4 * number : 4 * number + 4]
            x, y, width, height = box
            if (
                max(x, 0) - 1 <= left
                and max(y, 0) - 1 <= top
                and right <= min(x + width, size[1]) + 1
                and bottom <= min(y + height, size[0]) + 1
            ):
                return False
        return is_empty_within(self._mask(number, size), box)

    def _mask(self, number: int, size: tuple[int, int]) -> Rle:
        if number < 0:
            return _checked_mask(self._masks[~number], size)
        starts = self._polygon_starts
        polygons = [
            self._coordinates[starts[x] : starts[x + 1]].tolist()
            for x in range(*self._outline_starts[number : number + 2])
        ]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))

    def finish(self) -> Outlines:
        return Outlines(
            Decimals(np.asarray(self._coordinates)),
            np.array(self._polygon_starts),
            np.array(self._outline_starts),
            Texts(self._masks),
        )


def is_empty_within(mask: Rle, box: Box) -> bool:
    """Return whether a mask has no pixel among those that a box touches."""
    (x, y, box_width, box_height), (height, width) = box, mask["size"]
    left, top = math.floor(max(x, 0)), math.floor(max(y, 0))
    right, bottom = math.ceil(min(x + box_width, width)), math.ceil(min(y + box_height, height))
    corners = [left, top, right, top, right, bottom, left, bottom]
    (inside,) = coco_mask.frPyObjects([corners], height, width)
    return not coco_mask.area(coco_mask.merge([mask, inside], intersect=True))


def _checked_mask(counts: Any, size: tuple[int, int]) -> Rle:
    runs = _run_lengths(counts) if isinstance(counts, str) else list(map(int, counts))
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its mask's run lengths do not add up to the image's size")
    return coco_mask.frPyObjects({"size": list(size), "counts": runs}, *size)


def _run_lengths(text: str) -> list[int]:
    """Unpack COCO's string form: 5 bits a character, each run relative to the last of its kind."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 64:
            raise ValueError("its mask has a run that is longer than any image")
        if not bits & 32:
            value -= (1 << shift) if bits & 16 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
