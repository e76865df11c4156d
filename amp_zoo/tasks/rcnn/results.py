"""Turn the model's outputs into COCO results, in the pixels of the picture's file."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.tasks.rcnn.scenes import encode_mask

log = logging.getLogger(__name__)


def to_results(
    output: Mapping[str, Tensor], seen: tuple[int, ...], stored: tuple[int, ...]
) -> list[dict[str, Any]]:
    """`output` is for the picture at the size `seen`. Each `category_id` is still a label."""
    scale = torch.tensor([stored[1] / seen[1], stored[0] / seen[0]])
    boxes, results = output["boxes"] * scale.repeat(2), []
    for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
        if not all(values[index].isfinite().all() for values in output.values()):
            log.warning("Left out a detection that is not finite.")
            continue
        result = {
            "category_id": int(output["labels"][index]),
            "bbox": [round(x, 2) for x in (left, top, right - left, bottom - top)],
            "score": float(output["scores"][index]),
        }
        if "masks" in output:  # one at a time: a hundred masks of a large photo fill the memory
            mask = _paste(output["masks"][index], boxes[index], scale, stored)
            result["segmentation"] = encode_mask(mask.numpy())
        else:
            points = (output["keypoints"][index, :, :2] * scale).tolist()
            result["keypoints"] = [round(value, 2) for point in points for value in (*point, 1)]
        results.append(result)
    return results


def _paste(chances: Tensor, box: Tensor, scale: Tensor, size: tuple[int, ...]) -> Tensor:
    """Turn a box's mask (1, M, M) into one of the whole picture, of `size`.

    This exactly undoes how torchvision cuts its training targets, half a network pixel down and to
    the right. Its own pasting rounds the box to whole pixels, which costs small objects their AP.
    """
    spans, axes = [], []
    for axis, side in enumerate(size[::-1]):
        low, high = box[axis].item(), box[axis + 2].item()
        spans.append(slice(min(round(low), side), min(round(high), side)))
        centres = torch.arange(spans[-1].start, spans[-1].stop) + 0.5
        axes.append(2 * (centres - scale[axis] / 2 - low) / (high - low) - 1)
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)
    inside = F.grid_sample(chances[None], grid[None], padding_mode="border", align_corners=False)
    mask = torch.zeros(size, dtype=torch.bool)
    mask[spans[1], spans[0]] = inside[0, 0] > 0.5
    return mask
