"""Turn a path, a PIL image, an array or a tensor into the image that its file would give."""

import dataclasses
import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from amp_zoo.data.raster import Raster, from_pillow, valid_orientation
from amp_zoo.data.reader import ImageReader
from amp_zoo.errors import UserError, require_path
from amp_zoo.settings.schema import absolute

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor

_OVERSHOOT = 1e-3  # resizing and rounding can take floats just past 0 or 1


def as_image(source: ImageLike, reader: ImageReader) -> Tensor:
    """Return RGB (3, H, W) on the CPU: uint8, or float in [0, 1]."""
    if isinstance(source, str | os.PathLike):
        path = require_path(absolute(source), "predict")
        if path.is_dir():
            raise UserError(f"predict: {path} is a folder. Give one image, or use mode=predict.")
        return reader.read(path)
    if isinstance(source, Image.Image):
        orientation = valid_orientation(source.getexif().get(ExifTags.Base.Orientation))
        raster = dataclasses.replace(from_pillow(source), orientation=orientation)
    elif isinstance(source, Tensor):
        _require_layout("A tensor", source.shape, channel_axis=0)
        tensor = source.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        raster = _to_raster((tensor.permute(1, 2, 0) if tensor.dim() == 3 else tensor).numpy())
    elif isinstance(source, np.ndarray):
        _require_layout("An array", source.shape, channel_axis=-1)
        raster = _to_raster(source)
    else:
        raise UserError(
            f"predict takes a path, a PIL image, an array or a tensor, not {type(source).__name__}."
        )
    return reader.convert(raster, Path("The image"))


def _require_layout(kind: str, shape: tuple[int, ...], channel_axis: int) -> None:
    has_channels = len(shape) == 3 and shape[channel_axis] in (1, 3, 4)
    if 0 in shape or not (has_channels or len(shape) == 2):
        layout = "(3, H, W)" if channel_axis == 0 else "(H, W, 3)"
        raise UserError(f"{kind} must be one image, {layout} or (H, W), and not {tuple(shape)}.")


def _to_raster(values: np.ndarray) -> Raster:
    """Copy grey, RGB or RGBA values (H, W, ...), without alpha."""
    if values.ndim == 3:
        values = values[..., 0] if values.shape[2] == 1 else values[..., :3]
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return Raster(values.copy(), white=np.iinfo(values.dtype).max)
    if values.dtype.kind != "f":
        raise UserError(f"An image must be uint8, uint16, or float in [0, 1], not {values.dtype}.")
    low, high = values.min(), values.max()
    if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
        raise UserError(
            f"A float image must be in [0, 1], and not normalised. This has {low:g} to {high:g}."
        )
    return Raster(values.clip(0, 1), white=1)
