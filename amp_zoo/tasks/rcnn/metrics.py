"""Compute COCO average precision (AP), with pycocotools."""

import contextlib
import io
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head

Scored = tuple[GroundTruth, list[dict[str, Any]]]  # an image's ground truth and detections

_IOU_TYPES = {"box": "bbox", "mask": "segm", "keypoint": "keypoints"}


def average_precisions(
    images: Sequence[Scored], head: Head, classes: Classes, sigmas: Sequence[float]
) -> dict[str, float]:
    """Return AP, AP50 and AP75 for boxes and for `head`. They are NaN if nothing is labelled.

    If there are several classes, each that is labelled also gets its AP for `head`.
    """
    metrics, by_class, class_count = {}, {}, len(classes.ids)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its own table
        for kind in (head, "box"):
            annotations = [_annotations(target, kind) for target, _ in images]
            detections = [_detections(results) for _, results in images]
            targets = _index(images, class_count, annotations)
            predictions = _index(images, class_count, detections)
            evaluator = COCOeval(targets, predictions, _IOU_TYPES[kind])
            evaluator.params.kpt_oks_sigmas = np.array(sigmas)
            evaluator.params.maxDets = [_most_detections(images, evaluator.params.maxDets[-1])]
            evaluator.params.areaRng = evaluator.params.areaRng[:1]  # objects of all sizes
            evaluator.evaluate()
            evaluator.accumulate()
            # By IoU threshold (0.5, 0.55, ... 0.95), recall and class.
            precision = evaluator.eval["precision"][..., 0, 0]
            for name, values in (("ap", precision), ("ap50", precision[0]), ("ap75", precision[5])):
                metrics[f"{kind}_{name}"] = _mean_of_labelled(values)
            for index, name in enumerate(classes.distinct_names()):
                if kind == head and class_count > 1 and (precision[..., index] >= 0).any():
                    by_class[f"{kind}_ap/{name}"] = _mean_of_labelled(precision[..., index])
    return metrics | by_class


def _mean_of_labelled(precision: np.ndarray) -> float:
    known = precision[precision >= 0]  # it is −1 for a class with no label
    return float(known.mean()) if known.size else math.nan


def _most_detections(images: Sequence[Scored], standard: int) -> int:
    """Return COCO's limit for an image, unless that would keep a perfect model from an AP of 1."""
    counts = (Counter(x.label for x in target.instances) for target, _ in images)
    if all(count <= standard for some in counts for count in some.values()):
        return standard
    return max(standard, *(len(results) for _, results in images))


def _annotations(target: GroundTruth, kind: str) -> list[dict[str, Any]]:
    return [
        {
            "category_id": instance.label,
            "bbox": list(instance.box),
            "area": instance.area,
            "iscrowd": int(instance.is_crowd),
            "segmentation": instance.rle(target.size) if kind == "mask" else None,
            "keypoints": list(instance.keypoints),
            "num_keypoints": instance.labelled_keypoints,
        }
        for instance in target.instances
    ]


def _detections(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [result | {"area": result["bbox"][2] * result["bbox"][3]} for result in results]


def _index(images: Sequence[Scored], class_count: int, lists: list[list[dict[str, Any]]]) -> Any:
    """Build a `COCO` object from each image's list of entries.

    Unlike `COCO.loadRes`, this takes empty results. Ids start at 1, since 0 means unmatched.
    """
    entries = [x | {"image_id": number} for number, some in enumerate(lists, 1) for x in some]
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": number, "height": target.size[0], "width": target.size[1]}
            for number, (target, _) in enumerate(images, 1)
        ],
        "categories": [{"id": label} for label in range(1, class_count + 1)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco
