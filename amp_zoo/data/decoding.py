"""Decode an image file of any format to a `Raster`. Damage raises a UserError that names it."""

import contextlib
import dataclasses
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from amp_zoo.data import png, tiff
from amp_zoo.data.raster import (
    Header,
    Raster,
    from_pillow,
    grey_palette,
    require_pixel_limit,
    valid_orientation,
)
from amp_zoo.errors import UserError

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "WEBP")  # not EPS, which Pillow executes
_ANIMATED = ("GIF", "PNG", "WEBP")  # a JPEG's further images are previews and depth maps
_DAMAGE = (
    OSError,
    EOFError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    av.FFmpegError,
    imagecodecs.PngError,
    Image.DecompressionBombError,
)


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not an image, or its header is damaged.") from None
    except _DAMAGE as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}") from error


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open any image but a TIFF with Pillow, if it is within the limits."""
    with _naming_damage(path), png.large_metadata_allowed():
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            require_pixel_limit(image.height, image.width, path)
            yield image


def read_header(path: Path) -> Header:
    with _naming_damage(path):
        if tiff.is_tiff(path):
            return tiff.read_header(path)
    with open_image(path) as image:
        is_deep = image.mode.startswith(("I", "F")) or (_stated_maximum(image) or 0) > 255
        is_deep = is_deep or (image.format == "PNG" and png.bit_depth(path) > 8)
        size = image.height, image.width
        return Header(size, _orientation(path, image), is_deep, _is_animated(image))


def decode(path: Path) -> Raster:
    """Decode a file's image, or the first of several."""
    with _naming_damage(path):
        if tiff.is_tiff(path):
            return tiff.decode(path)
    with open_image(path) as image:
        return dataclasses.replace(
            _pixels(path, image),
            orientation=_orientation(path, image),
            is_lossy=image.format in ("JPEG", "MPO"),
            has_more_pages=_is_animated(image),
        )


def find_pages(path: Path) -> Sequence[Any]:
    """Return the places of the frames in a stack or an animation, for `decode_pages`.

    A file with a broken header has none. It keeps its place among single frames, so that its
    neighbours form no pair, and is named when it is read.
    """
    try:
        with _naming_damage(path):
            is_tiff = tiff.is_tiff(path)
            if is_tiff:
                tiff.read_header(path)
        if not is_tiff:
            with open_image(path) as image:
                first = int(image.info.get("default_image", False))  # it is not animated
                return range(first, getattr(image, "n_frames", 1) if _is_animated(image) else 1)
    except UserError:
        return []
    with _naming_damage(path):
        return tiff.find_frames(path)


def decode_pages(path: Path, places: Sequence[Any]) -> Iterator[Raster]:
    with _naming_damage(path):
        if tiff.is_tiff(path):
            yield from tiff.decode_frames(path, places)
            return
    with open_image(path) as image:
        orientation = _orientation(path, image)
        for place in places:
            image.seek(place)
            yield dataclasses.replace(_pixels(path, image), orientation=orientation)


def _is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATED and getattr(image, "is_animated", False)


def _orientation(path: Path, image: Image.Image) -> int:
    if image.format == "PNG" and not png.may_have_orientation(path):
        return 1
    return valid_orientation(image.getexif().get(ExifTags.Base.Orientation))


def _pixels(path: Path, image: Image.Image) -> Raster:
    if image.format == "PNG":
        return png.decode(path, image)
    white = _stated_maximum(image)
    return _decode_netpbm(path, image, white) if white else from_pillow(image)


def _stated_maximum(image: Any) -> int | None:
    """Return the white of a PGM or PPM file whose values Pillow would rescale."""
    if image.format != "PPM" or image.mode not in ("L", "I", "RGB"):
        return None
    decoder, _, _, arguments = image.tile[0]
    return None if decoder == "raw" else arguments[-1]


def _decode_netpbm(path: Path, image: Any, white: int) -> Raster:
    content = path.read_bytes()
    # Pillow and FFmpeg stretch the values, which may be ids, unless the maximum is the full range.
    header = f" {image.width} {image.height} {65535 if white > 255 else 255}\n".encode()
    packet = av.Packet(content[:2] + header + content[image.tile[0][2] :])
    decoder: Any = av.CodecContext.create("ppm", "r")
    (frame,) = decoder.decode(packet)
    values = np.array(frame.to_ndarray())
    if values.max() > white:
        raise ValueError(f"it has values outside 0..{white}, which its header states")
    if image.mode == "L" and white < 255:
        return Raster(values, palette=grey_palette(white))
    return Raster(values, white)
