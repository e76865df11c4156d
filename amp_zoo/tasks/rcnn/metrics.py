"""COCO average precision, by pycocotools."""

import contextlib
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from amp_zoo.tasks.rcnn.datasets import Truth
from amp_zoo.tasks.rcnn.scenes import Head

Scored = tuple[Truth, list[dict[str, Any]]]  # a picture's truth and results

_IOU_TYPES = {"box": "bbox", "mask": "segm", "keypoint": "keypoints"}


def average_precisions(
    pictures: Sequence[Scored], head: Head, class_count: int, sigmas: Sequence[float]
) -> dict[str, float]:
    """AP, AP50 and AP75 for boxes and for `head`. NaN if nothing is labelled."""
    metrics = {}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its own table
        for kind in (head, "box"):
            truths = _index(pictures, class_count, [_annotations(x, kind) for x, _ in pictures])
            found = _index(pictures, class_count, [_detections(x) for _, x in pictures])
            evaluator = COCOeval(truths, found, _IOU_TYPES[kind])
            evaluator.params.kpt_oks_sigmas = np.array(sigmas)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
            for name, value in zip(("ap", "ap50", "ap75"), evaluator.stats, strict=False):
                metrics[f"{kind}_{name}"] = float(value) if value >= 0 else math.nan
    return metrics


def _annotations(truth: Truth, kind: str) -> list[dict[str, Any]]:
    return [
        {
            "category_id": instance.label,
            "bbox": list(instance.box),
            "area": instance.area,
            "iscrowd": int(instance.is_crowd),
            "segmentation": instance.rle(truth.size) if kind == "mask" else None,
            "keypoints": list(instance.keypoints),
            "num_keypoints": instance.labelled_keypoints,
        }
        for instance in truth.instances
    ]


def _detections(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [result | {"area": result["bbox"][2] * result["bbox"][3]} for result in results]


def _index(pictures: Sequence[Scored], class_count: int, lists: list[list[dict[str, Any]]]) -> Any:
    """Unlike `COCO.loadRes`, this takes empty results. Ids start at 1: 0 means unmatched."""
    entries = [x | {"image_id": number} for number, some in enumerate(lists, 1) for x in some]
    coco = COCO()
    coco.dataset = {
        "images": [
            {"id": number, "height": truth.size[0], "width": truth.size[1]}
            for number, (truth, _) in enumerate(pictures, 1)
        ],
        "categories": [{"id": label} for label in range(1, class_count + 1)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco
