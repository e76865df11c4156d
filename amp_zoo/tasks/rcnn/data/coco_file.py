"""Read a COCO annotation file, as labelling tools export it."""

import contextlib
import dataclasses
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from amp_zoo.data.images import require_pixel_limit
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Instance, Rle

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 4 * 2**30  # COCO's largest has 0.44 GiB. Parsing takes several times as much.
_LONGEST_OUTLINE = 10**7  # pixels; pycocotools allocates for each


@dataclasses.dataclass(frozen=True, slots=True)
class ImageEntry:
    id: int | str
    file_name: str
    size: tuple[int, int]  # height and width, as stated
    instances: list[Instance]


@dataclasses.dataclass(frozen=True)
class CocoFile:
    classes: Classes
    images: list[ImageEntry]
    category_ids: dict[int, int | str]  # this file's id for each label


class _Unusable(Exception):
    """An annotation that is left out, with the reason."""


def read_coco(path: Path, head: Head, classes: Classes | None = None) -> CocoFile:
    """Read and check a COCO file, and log the annotations that are left out.

    With `classes`, the file's categories must be among them, and get their labels.
    """
    content = _read_json(path)
    with _naming_errors(path, "its categories"):
        file_classes = _read_classes(content["categories"], head)
    classes = classes or file_classes
    labels = _match_labels(file_classes, classes, path)
    images: dict[str, ImageEntry] = {}
    for index, image in enumerate(content["images"]):
        with _naming_errors(path, f"images[{index}]"):
            size = int(image["height"]), int(image["width"])
            if min(size) < 1 or str(image["id"]) in images:
                raise ValueError("its size is empty, or its id is used twice")
            require_pixel_limit(*size, "it")
            name = image["file_name"].replace("\\", "/")
            images[str(image["id"])] = ImageEntry(image["id"], name, size, [])

    left_out: Counter[str] = Counter()
    for index, annotation in enumerate(content["annotations"]):
        with _naming_errors(path, f"annotations[{index}]"):
            try:
                image = images.get(str(annotation["image_id"]))
                label = labels.get(str(annotation["category_id"]))
                if image is None or label is None:
                    raise _Unusable(f"an unknown {'image' if image is None else 'category'}_id")
                image.instances.append(_read_instance(annotation, label, image, head, classes))
                if isinstance(outline := image.instances[-1].outline, list):
                    given = sum(isinstance(x, list) for x in annotation["segmentation"])
                    left_out["polygons of under three points"] += max(0, given - len(outline))
            except _Unusable as reason:
                left_out[f"annotations with {reason}"] += 1
    for reason_text, count in (+left_out).items():
        log.warning("%s: left out %d %s.", path, count, reason_text)
    if not any(image.instances for image in images.values()):
        raise UserError(f"{path} has no usable {head} annotation.")
    return CocoFile(classes, list(images.values()), {labels[str(x)]: x for x in file_classes.ids})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES >> 30} GiB. Split it.")
        # Bytes, so that a BOM and UTF-16 are recognised.
        content = json.loads(path.read_bytes(), parse_float=_whole_if_possible)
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


def _whole_if_possible(text: str) -> float:
    """Parse 7.0 as 7: data frames write ids so, and not always on both sides of a reference."""
    number = float(text)
    return int(number) if number.is_integer() else number


@contextlib.contextmanager
def _naming_errors(path: Path, place: str) -> Iterator[None]:
    """Turn an error in reading a malformed entry into a `UserError` that names file and place."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path}: no {error} in {place}.") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path}: cannot read {place}: {str(error).rstrip('.')}.") from error


def _read_classes(categories: list[Any], head: Head) -> Classes:
    categories = sorted(categories, key=lambda x: (len(str(x["id"])), str(x["id"])))
    ids, names = [x["id"] for x in categories], [str(x["name"]) for x in categories]
    if len(set(map(str, ids))) < len(ids):
        raise ValueError("an id is used twice")
    if head == "mask":
        return Classes(ids, names)
    with_keypoints = [category for category in categories if category.get("keypoints")]
    if not with_keypoints:
        raise ValueError("none names its keypoints")
    if any(category["keypoints"] != with_keypoints[0]["keypoints"] for category in with_keypoints):
        raise ValueError("they have different keypoints, and the model predicts one set")
    keypoints = list(map(str, with_keypoints[0]["keypoints"]))
    bones = [list(map(int, bone)) for bone in with_keypoints[0].get("skeleton") or ()]
    first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, some tools from 0
    bones = [[end - first for end in bone] for bone in bones]
    drawable = [x for x in bones if len(x) == 2 and all(0 <= end < len(keypoints) for end in x)]
    return Classes(ids, names, keypoints, drawable)


def _match_labels(file_classes: Classes, classes: Classes, path: Path) -> dict[str, int]:
    """Return the label in `classes` for each of the file's category ids."""
    known = [(str(id_), name) for id_, name in zip(classes.ids, classes.names, strict=True)]
    labels = {}
    for id_, name in zip(map(str, file_classes.ids), file_classes.names, strict=True):
        if (id_, name) in known:
            labels[id_] = 1 + known.index((id_, name))
        elif classes.names.count(name) == 1:  # exports often number each split separately
            labels[id_] = 1 + classes.names.index(name)
        else:
            raise UserError(f"{path}: the model has no category {id_} ({name}).")
    if file_classes.keypoints != classes.keypoints:
        raise UserError(
            f"{path}: its keypoints are not the model's ({', '.join(classes.keypoints)})."
        )
    return labels


def _read_instance(
    annotation: dict[str, Any], label: int, image: ImageEntry, head: Head, classes: Classes
) -> Instance:
    height, width = image.size
    outline = _read_outline(annotation.get("segmentation"), image.size) if head == "mask" else None
    instance = Instance(label, (0, 0, 0, 0), 0, bool(int(annotation.get("iscrowd") or 0)), outline)
    if annotation.get("bbox"):
        x, y, box_width, box_height = _numbers(annotation["bbox"])
    elif outline is None:
        raise _Unusable("no box")
    else:
        x, y, box_width, box_height = coco_mask.toBbox(instance.rle(image.size)).tolist()
    if min(x + box_width, width) <= max(x, 0) or min(y + box_height, height) <= max(y, 0):
        raise _Unusable("a box that is empty or outside the image")
    area = float(annotation.get("area") or 0) or (
        float(coco_mask.area(instance.rle(image.size))) if outline else box_width * box_height
    )
    keypoints: Sequence[float] = ()
    if head == "keypoint":
        count = 3 * len(classes.keypoints)
        keypoints = _numbers(annotation.get("keypoints") or [0] * count)
        if len(keypoints) != count:
            raise ValueError(f"it has {len(keypoints)} keypoint values, not {count}")
    box = (x, y, box_width, box_height)
    return dataclasses.replace(instance, box=box, area=area, keypoints=keypoints)


def _read_outline(segmentation: Any, size: tuple[int, int]) -> list[list[float]] | Rle:
    """Return polygons or run lengths, checked in full, since pycocotools trusts its input."""
    if isinstance(segmentation, dict):
        if tuple(map(int, segmentation["size"])) != size:
            raise ValueError(f"its mask is {segmentation['size']}, and its image {list(size)}")
        counts = segmentation["counts"]
        runs = _run_lengths(counts) if isinstance(counts, str) else list(map(int, counts))
        if sum(runs) != size[0] * size[1] or min(runs) < 0:
            raise ValueError("its mask's run lengths do not add up to the image's size")
        return coco_mask.frPyObjects({"size": list(size), "counts": runs}, *size)
    if segmentation and not isinstance(segmentation[0], list):  # one polygon, without its list
        segmentation = [segmentation]
    polygons = [_numbers(polygon) for polygon in segmentation or () if len(polygon) >= 6]
    if not polygons:
        raise _Unusable("no polygon of three points or more")
    if any(len(x) % 2 or max(map(abs, x)) > 100 * max(size) for x in polygons):
        raise ValueError("a polygon has an odd number of values, or lies far outside the image")
    length = sum(abs(a - b) for x in polygons for a, b in zip(x, x[-2:] + x, strict=False))
    if length > _LONGEST_OUTLINE:
        raise ValueError(f"its outline is longer than {_LONGEST_OUTLINE:,} pixels")
    return polygons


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


def _numbers(values: Any) -> list[float]:
    numbers = list(map(float, values))
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a coordinate is not finite")
    return numbers
