"""Read a COCO annotation file, as labelling tools export it, into a few arrays."""

import contextlib
import dataclasses
import gc
import json
import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from pycocotools import mask as coco_mask

from amp_zoo.data.raster import require_pixel_limit
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.rcnn.data.categories import (
    id_text,
    match_keypoints,
    match_labels,
    plain_id,
    read_classes,
)
from amp_zoo.tasks.rcnn.data.keypoint_boxes import boxes_around
from amp_zoo.tasks.rcnn.data.outlines import OutlineCollector, Outlines, Unusable, is_empty_within
from amp_zoo.tasks.rcnn.data.packed import Texts, release_freed_memory
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Instance

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 4 * 2**30  # COCO's largest has 0.44 GiB. Parsing takes several times as much.
# Of the annotations. Slips of the hand are rarer than this, and a wrong export is not.
_MOST_EMPTY_MASKS = 0.05
_EMPTY_MASK = "a mask that has no pixel inside its box"
_UNKNOWN_CATEGORY = "an unknown category_id"
_IN_PIXELS = "Both must be in pixels of the whole image, and not in 0..1 or per cent."
_MALFORMED = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
# One annotation. An area of 0 is not stated.
_ANNOTATION = np.dtype(
    [
        *(("image", "i4"), ("label", "i4"), ("is_crowd", "?")),
        *(("outline", "i4"), ("area", "f8"), ("box", "f8", 4)),
    ]
)


@dataclasses.dataclass(frozen=True)
class CocoFile:
    """A file's images, numbered from 0 in its order, and their annotations."""

    path: Path
    classes: Classes
    category_ids: dict[int, int | str]  # this file's id for each label
    image_ids: Texts  # as JSON, since they are numbers or strings
    file_names: Texts
    sizes: np.ndarray  # (images, 2): height and width, as stated
    annotations: np.ndarray  # of `_ANNOTATION`, sorted by image
    starts: np.ndarray  # of each image's annotations, and their end
    keypoints: np.ndarray  # (annotations, 3 K)
    outlines: Outlines | None

    def __len__(self) -> int:
        return len(self.sizes)

    def image_id(self, image: int) -> int | str:
        return json.loads(self.image_ids[image])

    def size(self, image: int) -> tuple[int, int]:
        height, width = self.sizes[image].tolist()
        return height, width

    def instances(self, image: int) -> list[Instance]:
        """Unpack an image's annotations."""
        size, rows = self.size(image), slice(*self.starts[image : image + 2])
        instances = []
        for row, keypoints in zip(self.annotations[rows], self.keypoints[rows], strict=True):
            _, label, is_crowd, number, area, box = row.item()
            with _naming_errors(self.path, lambda: f"an annotation of {self.file_names[image]}"):
                outline = self.outlines.get(number, size) if self.outlines else None
            # Of very many run-length masks, only the first were checked at the start.
            if isinstance(outline, dict) and is_empty_within(outline, box):
                log.warning("%s: left out %s.", self.file_names[image], _EMPTY_MASK)
                continue
            instance = Instance(
                label, tuple(box.tolist()), area, is_crowd, outline, keypoints.tolist()
            )
            if not area:
                area = coco_mask.area(instance.rle(size)) if outline else box[2] * box[3]
                instance = dataclasses.replace(instance, area=float(area))
            instances.append(instance)
        return instances

    def sum_by_image(self, values: np.ndarray) -> np.ndarray:
        """Add up one value for each annotation to one for each image."""
        return np.bincount(self.annotations["image"], values, len(self))

    def used_labels(self) -> set[int]:
        return set(np.unique(self.annotations["label"]).tolist())

    def for_classes(self, classes: Classes, needs_annotations: bool = True) -> Self:
        """Return the file with the labels of a model that has these classes.

        With `needs_annotations`, the model must have the class of each annotation.
        """
        if classes == self.classes:
            return self
        used = self.used_labels() if needs_annotations else set()
        labels = match_labels(self.classes, classes, used, self.path)
        table = np.array([labels.get(label, 0) for label in range(len(self.classes.ids) + 1)])
        annotations = self.annotations.copy()
        annotations["label"] = table[annotations["label"]]
        ids = {labels[label]: id_ for label, id_ in self.category_ids.items() if label in labels}
        keypoints = np.zeros((len(annotations), len(classes.keypoints), 3))
        order = match_keypoints(self.classes, classes, self.path)
        keypoints[:, order] = self.keypoints.reshape(len(annotations), len(order), 3)
        return dataclasses.replace(
            self,
            classes=classes,
            category_ids=ids,
            annotations=annotations,
            keypoints=keypoints.reshape(len(annotations), 3 * len(classes.keypoints)),
        )


def read_coco(path: Path, head: Head, crowds_as_objects: bool = False) -> CocoFile:
    """Read and check a COCO file, and log the entries that are left out."""
    collects = gc.isenabled()
    gc.disable()  # it would search millions of new objects again and again, and none is garbage
    try:
        coco = _read(path, head)
    finally:
        if collects:
            gc.enable()
    release_freed_memory()
    if crowds_as_objects:
        coco.annotations["is_crowd"] = False
    return coco


def _read(path: Path, head: Head) -> CocoFile:
    outlines = OutlineCollector() if head == "mask" else None
    content = _read_json(path, outlines.take if outlines else _without_outline)
    return coco_from(content, path, head, outlines)


def coco_from(
    content: dict[str, Any], path: Path, head: Head, outlines: OutlineCollector | None = None
) -> CocoFile:
    """Check and pack COCO's three lists. `path` is for messages."""
    with _naming_errors(path, lambda: "its categories"):
        classes = read_classes(content["categories"], head)
    images = _Images(content["images"], path)
    if outlines:
        outlines.measure()
    annotations, keypoints = _read_annotations(
        content.pop("annotations"), images, classes, outlines
    )
    if images.unsized:
        log.warning(
            "%s: left out %d images that have no size and no annotation: %s.",
            *(path, len(images.unsized), first_few(list(images.unsized.values()), 2)),
        )
    if not len(annotations):
        raise UserError(f"{path} has no usable {head} annotation.")
    _require_keypoints_in_boxes(path, annotations["box"], keypoints)
    order = annotations["image"].argsort(kind="stable")
    annotations = annotations[order]
    return CocoFile(
        path,
        classes,
        dict(enumerate(classes.ids, 1)),
        Texts(images.ids),
        Texts(images.file_names),
        np.array(images.sizes),
        annotations,
        annotations["image"].searchsorted(np.arange(len(images.sizes) + 1)),
        keypoints[order],
        outlines.finish() if outlines else None,
    )


def _read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES >> 30} GiB. Split it.")
        # Bytes, so that a BOM and UTF-16 are recognised.
        content = json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{path} is nested hundreds of levels deep. COCO's has five.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f"{path} is not a COCO annotation file: it has no list of {key}.")
    return content


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


@contextlib.contextmanager
def _naming_errors(path: Path, place: Callable[[], str]) -> Iterator[None]:
    """Turn an error in reading a malformed entry into a `UserError` that names file and place."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path}: no {error} in {place()}.") from error
    except _MALFORMED as error:
        raise UserError(f"{path}: cannot read {place()}: {str(error).rstrip('.')}.") from error


class _Images:
    """Reads the list of images. A tool lists one that it could not open without a size."""

    def __init__(self, entries: list[Any], path: Path) -> None:
        self.path = path
        self.ids: list[str] = []
        self.file_names: list[str] = []
        self.sizes: list[tuple[int, int]] = []
        self.numbers: dict[str, int] = {}  # by id
        self.unsized: dict[str, str] = {}  # each one's place, by id
        index = 0
        with _naming_errors(path, lambda: f"images[{index}]"):
            for index, entry in enumerate(entries):
                self._add(entry, index)

    def _add(self, entry: dict[str, Any], index: int) -> None:
        id_ = id_text(entry["id"])
        if id_ in self.numbers or id_ in self.unsized:
            raise ValueError("its id is used twice")
        size = int(float(entry.get("height") or 0)), int(float(entry.get("width") or 0))
        if min(size) < 1:
            self.unsized[id_] = f"images[{index}] ({entry.get('file_name')})"
            return
        require_pixel_limit(*size, "it")
        self.numbers[id_] = len(self.sizes)
        self.ids.append(id_ if type(entry["id"]) is int else json.dumps(plain_id(entry["id"])))
        self.file_names.append(entry["file_name"].replace("\\", "/"))
        self.sizes.append(size)


def _read_annotations(
    entries: list[Any], images: _Images, classes: Classes, outlines: OutlineCollector | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the usable annotations as `_ANNOTATION`s, and their keypoints."""
    labels = {id_text(id_): label for label, id_ in enumerate(classes.ids, 1)}
    rows, keypoints, keypoint_values = array("d"), array("d"), 3 * len(classes.keypoints)
    left_out: defaultdict[str, list[int]] = defaultdict(list)  # their places, by reason
    index = 0
    with _naming_errors(images.path, lambda: f"annotations[{index}]"):
        boxless = []
        for index, entry in enumerate(entries if keypoint_values else ()):
            if _needs_a_box(entry, images, keypoint_values):
                boxless.append(entries[index])
        _add_boxes(boxless, images)
        for index, entry in enumerate(entries):
            try:
                rows.extend(_read_row(entry, images, labels, outlines))
            except Unusable as reason:
                left_out[str(reason)].append(index)
                continue
            if keypoint_values:
                keypoints.fromlist(_read_keypoints(entry, keypoint_values))
    empty = left_out.get(_EMPTY_MASK, [])
    if len(empty) > max(1, _MOST_EMPTY_MASKS * len(entries)):
        raise UserError(
            f"{images.path}: {len(empty)} of its {len(entries)} annotations have {_EMPTY_MASK}, "
            f"first annotations[{empty[0]}]. {_IN_PIXELS}"
        )
    if _UNKNOWN_CATEGORY in left_out:
        _refuse_other_numbering(images.path, entries, left_out[_UNKNOWN_CATEGORY][0], classes)
    for cause, places in left_out.items():
        log.warning("%s: left out %d annotations with %s.", images.path, len(places), cause)
    if outlines and (count := outlines.short_polygons):
        log.warning("%s: left out %d polygons of under three points.", images.path, count)
    annotations = unstructured_to_structured(np.asarray(rows).reshape(-1, 9), _ANNOTATION)
    return annotations, np.asarray(keypoints).reshape(len(annotations), keypoint_values)


def _needs_a_box(entry: dict[str, Any], images: _Images, keypoint_values: int) -> bool:
    """Return whether an annotation has keypoints, and no box or one of zeros in its place."""
    if any(map(float, entry.get("bbox") or ())) or id_text(entry["image_id"]) not in images.numbers:
        return False
    return any(x > 0 for x in _read_keypoints(entry, keypoint_values)[2::3])


def _add_boxes(entries: list[dict[str, Any]], images: _Images) -> None:
    if not entries:
        return
    keypoints = np.array([entry["keypoints"] for entry in entries], float)
    sizes = [images.sizes[images.numbers[id_text(entry["image_id"])]] for entry in entries]
    boxes = boxes_around(keypoints.reshape(len(entries), -1, 3), sizes)
    for entry, box in zip(entries, boxes.tolist(), strict=True):
        entry["bbox"] = box


def _read_row(
    entry: dict[str, Any],
    images: _Images,
    labels: dict[str, int],
    outlines: OutlineCollector | None,
) -> tuple[float, ...]:
    """Return the fields of one `_ANNOTATION`."""
    image_id = id_text(entry["image_id"])
    image, label = images.numbers.get(image_id), labels.get(id_text(entry["category_id"]))
    if image is None and image_id in images.unsized:
        raise ValueError(f"its image, {images.unsized[image_id]}, has no height and width")
    if image is None or label is None:
        raise Unusable("an unknown image_id" if image is None else _UNKNOWN_CATEGORY)
    height, width = size = images.sizes[image]
    outline = outlines.check(entry.get("segmentation"), size) if outlines else 0
    if box := entry.get("bbox"):
        x, y, box_width, box_height = map(float, box)
    elif outlines:
        x, y, box_width, box_height = outlines.box(outline, size)
    else:
        raise Unusable("no box")
    area = float(entry.get("area") or 0)
    if not 0 < area < math.inf:  # some tools sign it by the polygon's direction
        area = 0
    if not math.isfinite(x + y + box_width * box_height):
        raise ValueError("a coordinate is not finite")
    is_inside = x < width and y < height and x + box_width > 0 and y + box_height > 0
    if not (is_inside and x + box_width > x and y + box_height > y):
        raise Unusable("a box that is empty or outside the image")
    if outlines and outlines.misses(outline, size, (x, y, box_width, box_height)):
        raise Unusable(_EMPTY_MASK)
    is_crowd = int(entry.get("iscrowd") or 0) != 0
    return image, label, is_crowd, outline, area, x, y, box_width, box_height


def _refuse_other_numbering(path: Path, entries: list[Any], unknown: int, classes: Classes) -> None:
    """Refuse the unknown category of `entries[unknown]` if a listed category has no annotation.

    That is how ids that are off by one look, and then every class has another's name. A list that
    was only cut down to some classes has no unused one.
    """
    used = {id_text(entry["category_id"]) for entry in entries}
    if unused := [x for x in map(id_text, classes.ids) if x not in used]:
        raise UserError(
            f"{path}: annotations[{unknown}] has the category_id {entries[unknown]['category_id']}"
            f", which is not listed, and none has the listed {first_few(unused, 3)}. If the ids "
            "are off by one, renumber them. Else list that category, or remove its annotations."
        )


def _require_keypoints_in_boxes(path: Path, boxes: np.ndarray, keypoints: np.ndarray) -> None:
    """Refuse keypoints that mostly miss their boxes: the loss ignores each that lies outside."""
    is_labelled = keypoints[:, 2::3] > 0
    is_inside = is_labelled.copy()
    for axis in (0, 1):
        offsets = keypoints[:, axis::3] - boxes[:, axis, None]
        is_inside &= (offsets >= 0) & (offsets <= boxes[:, axis + 2, None])
    labelled, hit = is_labelled.any(axis=1).sum(), is_inside.any(axis=1).sum()
    if 2 * hit < labelled:
        raise UserError(
            f"{path}: {labelled - hit} of its {labelled} annotations with keypoints have none "
            f"inside their box. {_IN_PIXELS}"
        )


def _read_keypoints(entry: dict[str, Any], count: int) -> list[float]:
    values = list(map(float, entry.get("keypoints") or [0] * count))
    if len(values) != count:
        raise ValueError(f"it has {len(values)} keypoint values, not {count}")
    if not math.isfinite(sum(values)):
        raise ValueError("a coordinate is not finite")
    return values
