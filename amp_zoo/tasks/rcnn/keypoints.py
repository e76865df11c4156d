"""Say how sure the model is of each keypoint, and how far each is from its label."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from torch import Tensor

from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import Instance

Result = dict[str, Any]

_WINDOW = 7  # cells of a heatmap of 56: an eighth of the box's width and height
_LEAST_OVERLAP = 0.25  # box IoU. It is low, so that a poor detection adds to the error.


def confidences(heatmaps: Tensor) -> Tensor:
    """Turn logits (N, K, M, M) into the probability (N, K) that a point lies near its peak.

    torchvision's score is the peak's logit, which has no scale: its loss is a softmax.
    """
    logits = heatmaps.float().flatten(2)
    probabilities = logits.softmax(2).view_as(heatmaps)
    nearby = F.avg_pool2d(probabilities, _WINDOW, 1, _WINDOW // 2, divisor_override=1)
    return nearby.flatten(2).gather(2, logits.argmax(2, keepdim=True))[..., 0].clamp(max=1)


def keypoint_errors(
    images: Sequence[tuple[GroundTruth, list[Result]]], names: Sequence[str]
) -> dict[str, float]:
    """Return the mean distance of the labelled points from those found, in the files' pixels.

    An object that was not found has no distance. `keypoint_missed` is the fraction of those.
    """
    distances, is_missed = defaultdict(list), []
    for target, results in images:
        for instance, result in _matches(target.instances, results):
            is_missed.append(result is None)
            if result is None:
                continue
            true, found = np.reshape([instance.keypoints, result["keypoints"]], (2, -1, 3))
            for index in np.flatnonzero(true[:, 2]).tolist():
                distances[index].append(math.dist(true[index, :2], found[index, :2]))
    return {
        "keypoint_error": _mean([x for some in distances.values() for x in some]),
        "keypoint_missed": _mean(is_missed),
        **{f"keypoint_error/{name}": _mean(distances[n]) for n, name in enumerate(names)},
    }


def _matches(
    instances: Sequence[Instance], results: list[Result]
) -> Iterator[tuple[Instance, Result | None]]:
    """Pair each object that has keypoints with a detection. The surest choose first, by box."""
    free = [x for x in instances if not x.is_crowd]
    pairs: list[tuple[Instance, Result | None]] = []
    for result in sorted(results, key=lambda x: -x["score"]):
        if candidates := [x for x in free if x.label == result["category_id"]]:
            boxes = np.array([x.box for x in candidates], float)
            overlaps = coco_mask.iou(np.array([result["bbox"]], float), boxes, [0] * len(boxes))[0]
            if overlaps.max() >= _LEAST_OVERLAP:
                pairs.append((candidates[overlaps.argmax()], result))
                free.remove(pairs[-1][0])
    pairs += [(instance, None) for instance in free]
    return (pair for pair in pairs if pair[0].labelled_keypoints)


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else math.nan
