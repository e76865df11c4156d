"""Read, resize and write images. In memory they are (3, H, W): uint8, or float in [0, 1]."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.data.decoding import decode
from amp_zoo.data.raster import Raster, turn
from amp_zoo.errors import UserError
from amp_zoo.runs.storage import atomic_write

IMAGE_SUFFIXES = frozenset(
    {".apng", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)


def read_image(path: Path) -> Tensor:
    """Return one file's upright RGB image. A run's data goes through an `ImageReader`."""
    return to_image(decode(path), path)


def to_image(
    raster: Raster, path: Path, upright: bool = True, white_level: float | None = None
) -> Tensor:
    """Convert a raster to RGB: uint8, or float if it has more than 8 bits, so that none is lost."""
    values = turn(raster.values, raster.orientation if upright else 1)
    if raster.palette is not None:
        values = raster.palette.take(values, axis=0, mode="clip")
    elif raster.white != 255:
        values = values.astype(np.float32) / np.float32(_white(raster, path, white_level))
    if values.ndim == 2:
        values = np.stack([values] * 3, axis=-1)
    return torch.from_numpy(values).permute(2, 0, 1)


def _white(raster: Raster, path: Path, white_level: float | None) -> float:
    """Return the value that stands for white, and check that the raster's lie between 0 and it."""
    if raster.white and raster.states_its_white:
        return raster.white
    white = white_level or raster.white or (1 if raster.values.dtype.kind == "f" else None)
    low, high = raster.values.min(), raster.values.max()
    if not (low >= 0 and np.isfinite(high)):
        raise UserError(f"{path} has values that are negative or not finite. Black must be 0.")
    if white is None or high > white:
        problem = "its white is unknown" if white is None else f"white is taken to be {white:g}"
        raise UserError(f"{path} has values up to {high:g}, and {problem}. Set data.white_level.")
    return white


def write_png(path: Path, image: Tensor) -> None:
    """Write an image (3, H, W) or (1, H, W): uint8, or float in [0, 1]."""
    content = io.BytesIO()
    Image.fromarray(to_uint8(image).permute(1, 2, 0).squeeze(2).numpy()).save(content, "PNG")
    write_output(path, content.getvalue())


def write_output(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, and make its folders."""
    with atomic_write(path, sync=False) as file:
        file.write(content)


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [0, 1]. Floats stay as they are."""
    return images if images.is_floating_point() else images / 255


def to_uint8(images: Tensor) -> Tensor:
    """Round floats in [0, 1] to uint8. Other values are clamped, and NaN becomes 0."""
    if not images.is_floating_point():
        return images
    return (images.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def same_dtype(images: Sequence[Tensor]) -> list[Tensor]:
    """Return images that can be stacked: all as floats, if uint8 and floats are mixed."""
    is_mixed = len({image.dtype for image in images}) > 1
    return [to_float(image) if is_mixed else image for image in images]


def histogram(values: Tensor, bins: int) -> Tensor:
    """Count the integers 0 to `bins` − 1 along the last axis. `bincount` would wait for a GPU."""
    counts = torch.zeros(*values.shape[:-1], bins, dtype=torch.int64, device=values.device)
    return counts.scatter_add_(-1, values.long(), counts.new_ones(()).expand_as(values))


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (..., C, H, W) bilinearly, without aliasing."""
    return transforms.resize(images, list(size), antialias=True)


def shrink(images: Tensor, max_side: int | None) -> Tensor:
    """Scale (..., C, H, W) down, if need be, until neither side is longer than `max_side`."""
    size = images.shape[-2:]
    if max_side is None or max(size) <= max_side:
        return images
    return resize(images, tuple(max(1, round(side * max_side / max(size))) for side in size))
