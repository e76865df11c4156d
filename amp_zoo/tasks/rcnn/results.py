"""Turn the model's outputs into COCO results or torchvision's dict, in the pixels of the file."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_zoo.tasks.rcnn.config import MaskPasting
from amp_zoo.tasks.rcnn.data.scenes import encode_mask

log = logging.getLogger(__name__)

# The most mask pixels that are pasted at once: 256 MB of floats. A COCO image's 100 masks fit.
_PASTED_PIXELS = 2**26


def to_results(
    output: Mapping[str, Tensor],
    network_size: tuple[int, ...],
    file_size: tuple[int, ...],
    pasting: MaskPasting = None,
) -> list[dict[str, Any]]:
    """Convert one image's detections to COCO results. Each `category_id` is still a label.

    Each keypoint is x, y and its confidence.

    The work is done on `output`'s device, and fetched once. Only masks of more than
    `_PASTED_PIXELS` in all are fetched in several chunks.
    """
    count = len(output["boxes"])
    scale = (file_size[1] / network_size[1], file_size[0] / network_size[0])
    chunk_size = max(1, _PASTED_PIXELS // math.prod(file_size) if "masks" in output else count)
    results = []
    for start in range(0, count, chunk_size):
        chunk = {name: values[start : start + chunk_size] for name, values in output.items()}
        results += _convert(chunk, scale, file_size, pasting)
    return results


def to_detections(
    output: Mapping[str, Tensor],
    network_size: tuple[int, ...],
    file_size: tuple[int, ...],
    pasting: MaskPasting = None,
) -> dict[str, Tensor]:
    """Return one image's detections as torchvision's dict. Masks are probabilities (N, 1, H, W)."""
    scale = (file_size[1] / network_size[1], file_size[0] / network_size[0])
    boxes = _scaled(output["boxes"].unflatten(1, (2, 2)), scale)
    detections = {**output, "boxes": boxes.flatten(1)}
    if "masks" in output:
        columns = _paste(output["masks"][:, 0], boxes, scale, file_size, pasting)
        detections["masks"] = columns.mT[:, None]
    else:
        detections["keypoints"] = F.pad(_scaled(output["keypoints"], scale), [0, 1], value=1.0)
        detections.pop("keypoints_confidence", None)  # not one of torchvision's keys
    return detections


def _are_finite(output: Mapping[str, Tensor]) -> Tensor:
    """Return for each detection whether all its values are finite."""
    return torch.cat([x[..., None].flatten(1).isfinite() for x in output.values()], dim=1).all(1)


def _convert(
    output: Mapping[str, Tensor],
    scale: tuple[float, float],
    size: tuple[int, ...],
    pasting: MaskPasting,
) -> list[dict[str, Any]]:
    count = len(output["boxes"])
    boxes = _scaled(output["boxes"].view(count, 2, 2), scale)
    tensors = {
        "labels": output["labels"],
        "scores": output["scores"],
        "boxes": boxes,
        "is_finite": _are_finite(output),
    }
    if "masks" in output:
        tensors["mask_columns"] = _paste(output["masks"][:, 0], boxes, scale, size, pasting) > 0.5
    else:
        points = _scaled(output["keypoints"], scale)
        confidences = output.get("keypoints_confidence", torch.ones_like(points[..., 0]))
        tensors["keypoints"] = torch.cat([points, confidences[..., None]], dim=-1)
    fetched, results = _fetch_together(tensors), []

    for index, ((left, top), (right, bottom)) in enumerate(fetched["boxes"].tolist()):
        if not fetched["is_finite"][index]:
            log.warning("Left out a detection that is not finite.")
            continue
        result = {
            "category_id": int(fetched["labels"][index]),
            "bbox": [round(x, 2) for x in (left, top, right - left, bottom - top)],
            "score": float(fetched["scores"][index]),
        }
        if "masks" in output:
            result["segmentation"] = encode_mask(fetched["mask_columns"][index].T.numpy())
        else:
            triples = fetched["keypoints"][index].tolist()
            rounded = [(round(x, 2), round(y, 2), round(sure, 3)) for x, y, sure in triples]
            result["keypoints"] = [value for point in rounded for value in point]
        results.append(result)
    return results


def _scaled(points: Tensor, scale: tuple[float, float]) -> Tensor:
    """Scale (..., x and y) by Python numbers, which unlike a tensor need no copy to the device."""
    return torch.stack([points[..., 0] * scale[0], points[..., 1] * scale[1]], dim=-1)


def _paste(
    probabilities: Tensor,
    boxes: Tensor,
    scale: tuple[float, float],
    size: tuple[int, ...],
    pasting: MaskPasting,
) -> Tensor:
    """Spread the mask probabilities (N, M, M) of boxes (N, 2, 2) over a whole image of `size`.

    They are transposed, (N, W, H), since COCO's run lengths go column by column.
    """
    cells = torch.arange(probabilities.shape[-1], device=boxes.device)
    weights = []  # of bilinear sampling along x and along y: (N, pixels, M)
    for axis, side in enumerate(size[::-1]):
        low, high = boxes[:, :1, axis], boxes[:, 1:, axis]
        pixels = torch.arange(side, device=boxes.device)
        if pasting is None:
            position, is_inside = _exact_positions(pixels, low, high, len(cells), scale[axis])
        else:
            position, is_inside = _torchvision_positions(pixels, low, high, len(cells))
        nearness = (1 - (position[..., None] - cells).abs()).clamp(min=0)
        weights.append(nearness.where(is_inside[..., None], 0))
    along_x, along_y = weights
    return along_x @ probabilities.mT @ along_y.mT


def _exact_positions(
    pixels: Tensor, low: Tensor, high: Tensor, cells: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Return, along one axis, where in each mask a pixel lies, and whether it is in the box.

    This exactly undoes how torchvision cuts its training targets, half a network pixel down and to
    the right.
    """
    fraction = (pixels + 0.5 - scale / 2 - low) / (high - low)
    position = (fraction * cells - 0.5).clamp(0, cells - 1)
    return position, (pixels >= low.round()) & (pixels < high.round())


def _torchvision_positions(
    pixels: Tensor, low: Tensor, high: Tensor, cells: int
) -> tuple[Tensor, Tensor]:
    """Return the same for torchvision's `paste_masks_in_image`, whose loop cannot be exported.

    That puts a cell of zeros around the mask, widens the box to match, and cuts it to whole pixels,
    which costs small objects their AP.
    """
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((cells + 2) / cells)
    first, last = (centre - half).trunc(), (centre + half).trunc()
    position = (pixels + 0.5 - first) * ((cells + 2) / (last - first + 1)) - 1.5
    return position, (pixels >= first) & (pixels <= last)


def _fetch_together(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Bring tensors to the CPU in one copy of their bytes, so that the host waits once."""
    if all(x.is_cpu for x in tensors.values()):
        return tensors
    # The widest dtypes come first, so that each tensor starts at a multiple of its own width.
    widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    joined = torch.cat([x.contiguous().view(-1).view(torch.uint8) for x in widest_first.values()])
    pieces = joined.cpu().split([x.nbytes for x in widest_first.values()])
    return {
        name: piece.view(x.dtype).view(x.shape)
        for (name, x), piece in zip(widest_first.items(), pieces, strict=True)
    }
