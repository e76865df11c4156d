"""Follow objects through a video, by matching each frame's boxes to those before.

As in ByteTrack, only a sure detection starts a track, and an unsure one may continue it.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from pycocotools import mask as coco_mask
from scipy.optimize import linear_sum_assignment

Result = dict[str, Any]  # one detection, in COCO's form
Frame = TypeVar("Frame")

_MEMORY_FRAMES = 30  # after which a lost track is ended
_COASTING_FRAMES = 3  # for which a lost track is taken to keep its speed
_REACH = 1.5  # the farthest that a sure detection may be from its track, in box sizes
_UNSURE_OVERLAP = 0.3  # the IoU that an unsure detection needs with its track
_DUPLICATE = 0.7  # the fraction of the smaller box that a second detection of one object shares
_LASTING_FRAMES = 10  # in a row, which make an unexpected object a real one
_IMPOSSIBLE = 1e6


@dataclasses.dataclass
class _Track:
    number: int
    label: int
    box: np.ndarray  # x, y, width, height
    frame: int  # in which it was last seen
    velocity: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))

    def expected_box(self, frame: int) -> np.ndarray:
        return self.box + np.pad(self.velocity, (0, 2)) * min(frame - self.frame, _COASTING_FRAMES)

    def move_to(self, box: np.ndarray, frame: int) -> None:
        step = (_centres(box) - _centres(self.box)) / (frame - self.frame)
        self.velocity, self.box, self.frame = (self.velocity + step) / 2, box, frame


class Tracker:
    """Numbers the objects of one video, from 1. A detection that scores `sure_score` is sure.

    With `max_tracks`, the video is known to show that many objects. Then only the surest count,
    and one that was lost gets its number back, however late and wherever it returns.
    """

    def __init__(self, sure_score: float, max_tracks: int = 0) -> None:
        self.sure_score, self.max_tracks = sure_score, max_tracks
        self.overfull_frames = 0  # those with more sure objects than `max_tracks`
        self._numbers = itertools.count(1)
        self._tracks: list[_Track] = []

    def update(self, frame: int, results: Sequence[Result]) -> list[Result]:
        """Return the frame's detections that belong to a track, each with its `track`."""
        results = sorted(results, key=lambda x: -x["score"])
        if self.max_tracks:
            results = self._surest(results)
        else:
            self._tracks = [x for x in self._tracks if frame - x.frame <= _MEMORY_FRAMES]
        sure = [x for x in results if x["score"] >= self.sure_score]
        tracked: list[Result] = []
        unmatched = self._match(frame, sure, tracked, are_sure=True)
        for result in unmatched:
            if not _repeats(result, tracked):
                tracked.append(result | {"track": self._start_track(frame, result)})
        self._match(frame, results[len(sure) :], tracked, are_sure=False)
        return sorted(tracked, key=lambda x: x["track"])

    def making_room(
        self, frames: Iterable[tuple[Frame, list[Result]]]
    ) -> Iterator[tuple[Frame, list[Result]]]:
        """Pass frames and their detections on, and raise `max_tracks` to the objects that last.

        It reads ahead, so that such an object has its track from its first frame on.
        """
        ahead: collections.deque[tuple[Frame, list[Result]]] = collections.deque()
        counts: collections.deque[int] = collections.deque(maxlen=_LASTING_FRAMES)
        for frame, results in frames:
            ahead.append((frame, results))
            counts.append(len(_distinct(x for x in results if x["score"] >= self.sure_score)))
            if len(ahead) == _LASTING_FRAMES:
                self.max_tracks = max(self.max_tracks, min(counts))
                yield ahead.popleft()
        self.max_tracks = max(self.max_tracks, min(counts, default=0))  # for a shorter clip
        yield from ahead

    def _surest(self, results: list[Result]) -> list[Result]:
        distinct = _distinct(results)
        others = distinct[self.max_tracks :]
        self.overfull_frames += any(x["score"] >= self.sure_score for x in others)
        return distinct[: self.max_tracks]

    def _start_track(self, frame: int, result: Result) -> int:
        """Return a new number, or if all are given out, that of the nearest lost track."""
        box = np.array(result["bbox"], float)
        if 0 < self.max_tracks == len(self._tracks):
            lost = [track for track in self._tracks if track.frame < frame]
            number = min(lost, key=lambda x: math.dist(_centres(x.box), _centres(box))).number
            self._tracks = [track for track in self._tracks if track.number != number]
        else:
            number = next(self._numbers)
        self._tracks.append(_Track(number, result["category_id"], box, frame))
        return number

    def _match(
        self, frame: int, results: list[Result], tracked: list[Result], are_sure: bool
    ) -> list[Result]:
        """Add to `tracked` the results that continue a free track, and return the others."""
        tracks = [track for track in self._tracks if track.frame < frame]
        if not are_sure:
            results = [x for x in results if not _repeats(x, tracked)]
        if not (tracks and results):
            return results
        expected = np.array([track.expected_box(frame) for track in tracks])
        boxes = np.array([x["bbox"] for x in results], float)
        overlaps = coco_mask.iou(expected, boxes, [0] * len(boxes))
        sizes = np.maximum(expected[:, None, 2:], boxes[:, 2:]).max(axis=2).clip(min=1)
        distances = np.linalg.norm(_centres(expected)[:, None] - _centres(boxes), axis=2) / sizes
        is_possible = np.equal.outer([x.label for x in tracks], [x["category_id"] for x in results])
        is_possible &= distances <= _REACH if are_sure else overlaps >= _UNSURE_OVERLAP
        # Of two detections of one object, the surer should continue its track.
        costs = 1 - overlaps + distances - np.array([x["score"] for x in results])
        costs += np.array([[min(1, (frame - track.frame) / _MEMORY_FRAMES)] for track in tracks])
        matched = set()
        pairs = linear_sum_assignment(np.where(is_possible, costs, _IMPOSSIBLE))
        for row, column in zip(*pairs, strict=True):
            if is_possible[row, column]:
                tracks[row].move_to(boxes[column], frame)
                tracked.append(results[column] | {"track": tracks[row].number})
                matched.add(column)
        return [result for column, result in enumerate(results) if column not in matched]


def _centres(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., :2] + boxes[..., 2:] / 2


def _distinct(results: Iterable[Result]) -> list[Result]:
    """Return the surest detection of each object, in the order of their scores."""
    distinct: list[Result] = []
    for result in sorted(results, key=lambda x: -x["score"]):
        if not _repeats(result, distinct):
            distinct.append(result)
    return distinct


def _repeats(result: Result, tracked: Sequence[Result]) -> bool:
    """Return whether a detection shows an object that is tracked already. NMS lets parts pass."""
    others = [x for x in tracked if x["category_id"] == result["category_id"]]
    if not others:
        return False
    if "segmentation" in result:  # the boxes of two thin objects may well cover each other
        own, theirs = [result["segmentation"]], [x["segmentation"] for x in others]
    else:
        own, theirs = [result["bbox"]], [x["bbox"] for x in others]
    # With `iscrowd`, pycocotools divides the intersection by the first one's area.
    covered = coco_mask.iou(own, theirs, [1] * len(others)), coco_mask.iou(theirs, own, [1])
    return max(x.max() for x in covered) >= _DUPLICATE
