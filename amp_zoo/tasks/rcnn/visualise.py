"""Draw detections over their image, for TensorBoard and for predictions."""

import colorsys
import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import Classes, decode_mask

_GOLDEN_RATIO = 0.618  # steps of hue that keep neighbours in a list far apart
_SURE_KEYPOINT = 0.5

Colour = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Objects:
    """What an overlay shows: results in COCO's form, and a caption that says whose they are."""

    results: list[dict[str, Any]]
    caption: str


def ground_truth_as_results(target: GroundTruth) -> Objects:
    """Convert all annotations except crowds to the form that `overlay` draws."""
    results = [
        {"category_id": x.label, "bbox": x.box, "keypoints": x.keypoints}
        | ({"segmentation": x.rle(target.size)} if x.outline else {})
        for x in target.instances
        if not x.is_crowd
    ]
    return Objects(results, "truth")


def confident(results: Sequence[dict[str, Any]], min_score: float) -> Objects:
    """Return the detections that score at least `min_score`. If none does, the caption says why."""
    if shown := [result for result in results if result["score"] >= min_score]:
        return Objects(shown, "prediction")
    if not results:
        return Objects([], "prediction: nothing detected")
    best = max(result["score"] for result in results)
    return Objects([], f"prediction: all scores are below {min_score:g}; the best is {best:.3g}")


def overlay(image: Tensor, objects: Objects, classes: Classes) -> Tensor:
    """Draw masks, keypoints, boxes, names and the caption over an image, uint8 (3, H, W).

    The image has the results' size, and each `category_id` is a label.
    """
    canvas = Image.fromarray(image.permute(1, 2, 0).numpy())
    pen, line = ImageDraw.Draw(canvas), max(1, round(max(canvas.size) / 400))
    font = ImageFont.load_default(max(8, 10 * line))
    if objects.caption:
        _write_caption(canvas, objects.caption)
    for number, result in enumerate(objects.results):
        colour = _colour(result.get("track", number + 1) - 1)
        if "segmentation" in result:
            opacity = (110 * decode_mask(result["segmentation"])).numpy()
            canvas.paste(colour, mask=Image.fromarray(opacity))
        left, top, width, height = result["bbox"]
        pen.rectangle([left, top, left + width, top + height], outline=colour, width=line)
        track = f" {result['track']}" if "track" in result else ""
        score = f" ({result['score']:.2f})" if "score" in result else ""
        caption = classes.names[result["category_id"] - 1] + track + score
        right = max(0, canvas.width - pen.textlength(caption, font))
        place = min(left, right), max(0, top - 12 * line)  # above the box, to hide no keypoint
        pen.text(place, caption, colour, font, stroke_width=1, stroke_fill="black")
        _draw_keypoints(pen, result.get("keypoints", ()), classes, colour, line)
    if objects.results and classes.keypoints:
        _write_legend(canvas, classes.keypoints, line)
    return torch.from_numpy(np.array(canvas)).permute(2, 0, 1)


def _colour(number: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _keypoint_colour(index: int) -> Colour:
    return _colour(index + 1)  # the first object's box has colour 0


def _draw_keypoints(
    pen: ImageDraw.ImageDraw, values: Sequence[float], classes: Classes, colour: Colour, line: int
) -> None:
    """Draw each labelled point in its own colour: as a dot, or as a ring if it is unsure."""
    points = {i // 3: values[i : i + 3] for i in range(0, len(values), 3) if values[i + 2]}
    for start, end in classes.skeleton:
        if start in points and end in points:
            pen.line([*points[start][:2], *points[end][:2]], colour, line)
    radius = 2 * line
    for index, (x, y, confidence) in points.items():
        own, box = _keypoint_colour(index), [x - radius, y - radius, x + radius, y + radius]
        pen.ellipse(box, own if confidence >= _SURE_KEYPOINT else None, own)


def _write_legend(canvas: Image.Image, names: Sequence[str], line: int) -> None:
    """Name the keypoints in their colours, in the lower right corner, if they hide little there."""
    size = max(10, 7 * line)
    if len(names) * size > canvas.height / 2 or canvas.width < 20 * size:
        return
    pen = ImageDraw.Draw(canvas)
    width = max(pen.textlength(name, font_size=size) for name in names)
    left, top = canvas.width - width - 4, canvas.height - len(names) * size - 4
    pen.rectangle([left - 4, top - 2, canvas.width, canvas.height], "black")
    for index, name in enumerate(names):
        pen.text((left, top + index * size), name, _keypoint_colour(index), font_size=size)


def _write_caption(canvas: Image.Image, caption: str) -> None:
    """Write white on black in the lower left corner, in as many lines as the width needs."""
    size = max(9, canvas.width // 32)
    text = textwrap.fill(caption, max(10, int(1.8 * canvas.width / size)))
    pen = ImageDraw.Draw(canvas)
    _, _, width, height = pen.multiline_textbbox((0, 0), text, spacing=1, font_size=size)
    top = canvas.height - height - 2
    pen.rectangle([0, top, width + 3, canvas.height], "black")
    pen.multiline_text((2, top), text, "white", spacing=1, font_size=size)
