"""torchvision's R-CNN inference, rewritten so that `torch.export` can trace it for any image size.

torchvision drops boxes at each step, branches on how many are left, and loops over them in Python.
Here the numbers of proposals and detections are fixed: a dropped box stays, with a score of
`_DROPPED`, until the end. The networks are the model's own, and so are all thresholds.

It does more work than the original: it pools each box from every level, and enlarges each
keypoint's heatmap to the image's size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms, roi_align

from amp_zoo.networks.any_size import as_new_symbol
from amp_zoo.precision.torch_private import assume

_DROPPED = -1.0  # below every probability
_SMALLEST_DETECTION = 1e-2  # torchvision's, in pixels
_CUBIC = -0.75  # the parameter of torch's bicubic kernel


def detect(model: Any, image: Tensor) -> dict[str, Tensor]:
    """Return `model([image])[0]` in eval mode, for a float image (3, H, W)."""
    size, heads = image.shape[1:], model.roi_heads
    stride = model.transform.size_divisible
    height, width = (stride * as_new_symbol((side + stride - 1) // stride) for side in size)
    padded = F.pad(model.transform.normalize(image), [0, width - size[1], 0, height - size[0]])
    features = model.backbone(padded[None])
    proposals, objectness = _propose(model.rpn, list(features.values()), (height, width), size)
    found = _classify(heads, features, proposals, objectness, size)

    # The heads get one box at least, as some kernels refuse an empty batch.
    is_kept = found["scores"] > _DROPPED
    rows = (is_kept | (torch.arange(len(is_kept)) == 0)).nonzero()[:, 0]
    assume(rows.shape[0] >= 1)
    found = {name: values[rows] for name, values in found.items()}
    if heads.has_mask():
        pooled = _pool(heads.mask_roi_pool, features, found["boxes"])
        logits = heads.mask_predictor(heads.mask_head(pooled))
        found["masks"] = logits[torch.arange(rows.shape[0]), found["labels"]][:, None].sigmoid()
    else:
        pooled = _pool(heads.keypoint_roi_pool, features, found["boxes"])
        heatmaps = heads.keypoint_predictor(heads.keypoint_head(pooled))
        found["keypoints"], found["keypoints_scores"] = _peaks(heatmaps, found["boxes"], size)
    return found | {"is_kept": is_kept[rows]}


def _propose(
    rpn: Any, levels: list[Tensor], padded_size: Sequence[int], size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the RPN's best boxes, and their probabilities of being an object."""
    count, all_boxes, all_scores = rpn.pre_nms_top_n(), [], []
    cell_anchors = rpn.anchor_generator.cell_anchors
    for cell, logits, offsets in zip(cell_anchors, *rpn.head(levels), strict=True):
        rows, columns = logits.shape[2:]
        logits = logits[0].permute(1, 2, 0).flatten()
        # A small level has fewer than `count` anchors.
        best, index = torch.cat([logits, torch.full((count,), -torch.inf)]).topk(count)
        exists = index < logits.shape[0]
        index = index.where(exists, 0)
        position, shape = index // len(cell), index % len(cell)
        row_length = torch.full((), columns, dtype=torch.int64)  # ONNX's % takes no symbol
        x = position % row_length * (padded_size[1] // columns)
        y = position // row_length * (padded_size[0] // rows)
        anchors = torch.stack([x, y, x, y], dim=1) + cell[shape]
        offsets = offsets[0].permute(1, 2, 0).reshape(-1, 4)[index]
        boxes = _clip(rpn.box_coder.decode_single(offsets, anchors), size)
        scores = best.sigmoid()
        is_valid = exists & _is_large(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        all_boxes.append(boxes)
        all_scores.append(scores.where(is_valid, _DROPPED))
    boxes, level = torch.cat(all_boxes), torch.arange(len(levels) * count) // count
    index, scores = _suppress(
        boxes, torch.cat(all_scores), level, rpn.nms_thresh, rpn.post_nms_top_n()
    )
    return boxes[index], scores


def _classify(
    heads: Any,
    features: dict[str, Tensor],
    proposals: Tensor,
    objectness: Tensor,
    size: Sequence[int],
) -> dict[str, Tensor]:
    """Return the best `boxes`, `labels` and `scores` of the box head."""
    pooled = _pool(heads.box_roi_pool, features, proposals)
    logits, offsets = heads.box_predictor(heads.box_head(pooled))
    count, classes = logits.shape
    boxes = heads.box_coder.decode_single(offsets, proposals).view(count, classes, 4)
    boxes = _clip(boxes[:, 1:].reshape(-1, 4), size)
    scores = logits.softmax(1)[:, 1:].where(objectness[:, None] > _DROPPED, _DROPPED).flatten()
    is_valid = (scores > heads.score_thresh) & _is_large(boxes, _SMALLEST_DETECTION)
    labels = torch.arange(1, classes).repeat(count)
    index, scores = _suppress(
        boxes, scores.where(is_valid, _DROPPED), labels, heads.nms_thresh, heads.detections_per_img
    )
    return {"boxes": boxes[index], "labels": labels[index], "scores": scores}


def _clip(boxes: Tensor, size: Sequence[int]) -> Tensor:
    height, width = (torch.full((), side, dtype=boxes.dtype) for side in size)
    return boxes.clamp(min=0).minimum(torch.stack([width, height, width, height]))


def _is_large(boxes: Tensor, smallest: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0] >= smallest) & (boxes[:, 3] - boxes[:, 1] >= smallest)


def _suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Apply NMS within each group. Return the indices and scores of exactly `count` boxes."""
    apart = boxes + (groups * (boxes.max() + 1))[:, None]  # so that groups do not overlap
    valid = (scores > _DROPPED).nonzero()[:, 0]
    # torchvision promises the exporter that NMS keeps two boxes or more. These two it always does.
    spare = torch.tensor([[-2.0, -2.0, -1.0, -1.0], [-4.0, -4.0, -3.0, -3.0]])
    order = nms(
        torch.cat([apart[valid], spare]), torch.cat([scores[valid], spare[:, 0]]), threshold
    )
    kept = torch.cat([valid, torch.full((2,), -1)])[order]
    index = torch.cat([kept, torch.full((count,), -1)])[torch.arange(count)]
    return index.clamp(min=0), scores[index.clamp(min=0)].where(index >= 0, _DROPPED)


def _pool(pool: Any, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
    """Apply a `MultiScaleRoIAlign`: pool each box from every level, and keep that of its size."""
    rois, levels = F.pad(boxes, [1, 0]), pool.map_levels([boxes])[:, None, None, None]
    maps = [values for name, values in features.items() if name in pool.featmap_names]
    pooled = torch.zeros(())
    for level, (values, scale) in enumerate(zip(maps, pool.scales, strict=True)):
        here = roi_align(values, rois, pool.output_size, scale, pool.sampling_ratio)
        pooled = here.where(levels == level, pooled)
    return pooled


def _peaks(heatmaps: Tensor, boxes: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Enlarge heatmaps (N, K, M, M) to their boxes, and return each one's peak and its score."""
    extents = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    pixels = extents.ceil()
    along_x = _bicubic_weights(pixels[:, :1], size[1], heatmaps.shape[3])
    along_y = _bicubic_weights(pixels[:, 1:], size[0], heatmaps.shape[2])
    points, scores = [], []
    for heatmap in heatmaps.unbind(1):  # one at a time, to bound the memory
        row_peaks, columns = (along_y @ heatmap @ along_x.mT).max(2)
        peak, row = row_peaks.max(1, keepdim=True)
        points.append(torch.cat([columns.gather(1, row), row], dim=1))
        scores.append(peak)
    # Past its box an enlarged heatmap repeats its last pixel.
    indices = torch.stack(points, dim=1).float().minimum(pixels[:, None] - 1)
    positions = (indices + 0.5) * (extents / pixels)[:, None] + boxes[:, None, :2]
    return F.pad(positions, [0, 1], value=1.0), torch.cat(scores, dim=1)


def _bicubic_weights(pixels: Tensor, side: int, cells: int) -> Tensor:
    """Return the matrices (N, side, cells) that resize `cells` values to `pixels` (N, 1) values."""
    position = (torch.arange(side).float().minimum(pixels - 1) + 0.5) * (cells / pixels) - 0.5
    weights = torch.zeros(())
    for offset in (-1, 0, 1, 2):
        tap = position.floor() + offset
        x = (position - tap).abs()
        near = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1
        far = _CUBIC * (((x - 5) * x + 8) * x - 4)
        is_tap = tap.clamp(0, cells - 1)[..., None] == torch.arange(cells).float()
        weights = weights + is_tap.float() * near.where(x <= 1, far)[..., None]
    return weights
