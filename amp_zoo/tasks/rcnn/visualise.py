"""Draw detections over their image, for TensorBoard and for predictions."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import Classes, decode_mask

_GOLDEN_RATIO = 0.618  # steps of hue that keep neighbours in a list far apart


def ground_truth_as_results(target: GroundTruth) -> list[dict[str, Any]]:
    """Convert all annotations except crowds to the form that `overlay` draws."""
    return [
        {"category_id": x.label, "bbox": x.box, "keypoints": x.keypoints}
        | ({"segmentation": x.rle(target.size)} if x.outline else {})
        for x in target.instances
        if not x.is_crowd
    ]


def overlay(image: Tensor, results: Sequence[dict[str, Any]], classes: Classes) -> Tensor:
    """Draw the results' masks, keypoints, boxes and names over an image, uint8 (3, H, W).

    The image has the results' size, and each `category_id` is a label.
    """
    canvas = Image.fromarray(image.permute(1, 2, 0).numpy())
    pen, line = ImageDraw.Draw(canvas), max(1, round(max(canvas.size) / 400))
    font = ImageFont.load_default(max(8, 10 * line))
    for number, result in enumerate(results):
        colour = tuple(
            round(255 * x) for x in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.8, 1)
        )
        if "segmentation" in result:
            opacity = (110 * decode_mask(result["segmentation"])).numpy()
            canvas.paste(colour, mask=Image.fromarray(opacity))
        values = result.get("keypoints", ())
        points = {
            i // 3: tuple(values[i : i + 2]) for i in range(0, len(values), 3) if values[i + 2]
        }
        for start, end in classes.skeleton:
            if start in points and end in points:
                pen.line([points[start], points[end]], colour, line)
        for x, y in points.values():
            pen.ellipse([x - line, y - line, x + line, y + line], "white")
        left, top, width, height = result["bbox"]
        pen.rectangle([left, top, left + width, top + height], outline=colour, width=line)
        score = f" {result['score']:.2f}" if "score" in result else ""
        caption = classes.names[result["category_id"] - 1] + score
        pen.text((left + 2 * line, top), caption, colour, font, stroke_width=1, stroke_fill="black")
    return torch.from_numpy(np.array(canvas)).permute(2, 0, 1)


def confident(results: Sequence[dict[str, Any]], min_score: float) -> list[dict[str, Any]]:
    """Return the detections that score at least `min_score`."""
    return [result for result in results if result["score"] >= min_score]
