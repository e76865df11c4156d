"""Real photographs that need no download: those inside scikit-image's wheel."""

import functools
import importlib.resources
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from amp_zoo.data.images import read_image, shrink

Split = Literal["train", "validation"]

_PHOTOS = {
    "train": (
        "astronaut.png",
        "brick.png",
        "camera.png",
        "coins.png",
        "grass.png",
        "hubble_deep_field.jpg",
        "ihc.png",
        "retina.jpg",
        "rocket.jpg",
    ),
    "validation": ("chelsea.png", "coffee.png", "gravel.png"),
}


def _file(name: str) -> Path:
    return Path(str(importlib.resources.files("skimage"))) / "data" / name


def photo_files(split: Split) -> list[Path]:
    """Return a split's files. No photo is in both splits."""
    return [_file(name) for name in _PHOTOS[split]]


@functools.cache
def sample_photos(split: Split, max_side: int) -> tuple[Tensor, ...]:
    """Return a split's photos as uint8 (3, H, W), shrunk to `max_side`."""
    return tuple(shrink(read_image(file), max_side) for file in photo_files(split))


def stereo_pair() -> tuple[Tensor, Tensor]:
    """Return Middlebury 2014's motorcycle (Scharstein et al.), as views and a disparity.

    The left and right views are (2, 3, H, W). The left view's measured disparity (H, W) is in
    pixels, and not finite where it is unknown.
    """
    views = [read_image(_file(f"motorcycle_{side}.png")) for side in ("left", "right")]
    with np.load(_file("motorcycle_disp.npz")) as archive:
        return torch.stack(views), torch.from_numpy(archive["arr_0"])
