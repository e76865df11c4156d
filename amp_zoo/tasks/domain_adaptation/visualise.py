"""Show label maps in colour, for TensorBoard and for predictions."""

import colorsys
import io
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from amp_zoo.data.captions import side_by_side
from amp_zoo.data.images import write_output

# Hues a golden ratio apart, in three shades. The last entry, for ignored pixels, is black.
_PALETTE = torch.tensor(
    [colorsys.hsv_to_rgb((0.58 + 0.618 * n) % 1, 0.75, 1 - n % 3 / 5) for n in range(255)]
    + [(0, 0, 0)]
)


def tensorboard_images(
    image: Tensor, colours: Mapping[str, Tensor], target: Tensor
) -> dict[str, Tensor]:
    """Return named images of one sample. All arguments are RGB (3, H, W) in [0, 1].

    `colours` has the `student`'s prediction, and in stage 1 the `raw` and `rectified` labels.
    """
    # With no caption, so that it is the data pixel for pixel. The report labels it.
    images = {"picture_found_true": torch.cat([image, colours["student"], target], dim=2)}
    if pseudo_labels := {f"{name} labels": x for name, x in colours.items() if name != "student"}:
        images["raw_and_rectified"] = side_by_side(pseudo_labels)
    return images


def label_colours(labels: Tensor) -> Tensor:
    """Turn classes (H, W) into RGB (3, H, W) in [0, 1]."""
    return _PALETTE[labels].permute(2, 0, 1)


def overlay(image: Tensor, labels: Tensor) -> Tensor:
    """Blend an image (3, H, W) in [0, 1] with the colours of its labels (H, W)."""
    return torch.lerp(image, label_colours(labels), 0.5)


def write_labels(path: Path, labels: Tensor) -> None:
    """Write a palette PNG: its pixel values are the classes, and a viewer shows them in colour."""
    image, content = Image.fromarray(labels.to(torch.uint8).numpy()), io.BytesIO()
    image.putpalette((255 * _PALETTE).round().to(torch.uint8).flatten().tolist())
    image.save(content, "PNG")
    write_output(path, content.getvalue())
