"""Draw COCO results over their picture."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from amp_zoo.tasks.rcnn.datasets import Truth
from amp_zoo.tasks.rcnn.scenes import Classes, decode_mask

_GOLDEN_RATIO = 0.618  # steps of hue that keep neighbours in a list far apart


def truth_as_results(truth: Truth) -> list[dict[str, Any]]:
    return [
        {"category_id": x.label, "bbox": x.box, "keypoints": x.keypoints}
        | ({"segmentation": x.rle(truth.size)} if x.outline else {})
        for x in truth.instances
        if not x.is_crowd
    ]


def overlay(image: Tensor, results: Sequence[dict[str, Any]], classes: Classes) -> Tensor:
    """`image` is uint8 (3, H, W) at the results' size, and each `category_id` is a label."""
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
