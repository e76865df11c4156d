"""Decode a TIFF of any layout with tifffile."""

import contextlib
import dataclasses
import itertools
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from amp_zoo.data.raster import (
    Header,
    Raster,
    from_pillow,
    grey_palette,
    require_pixel_limit,
    turn,
    valid_orientation,
)
from amp_zoo.errors import UserError, first_line

log = logging.getLogger(__name__)

# A page of the file, and which of its images. Only volumes and ImageJ's large stacks have several.
Place = tuple[int, int]

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_LOSSY = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        places = _first_places(file)
        page = file.pages[places[0][0]]
        require_pixel_limit(page.imagelength, page.imagewidth, path)
        size = page.imagelength, page.imagewidth
        return Header(size, _orientation(page), _bits(page) > 8, len(places) > 1)


def decode(path: Path) -> Raster:
    """Decode the first image that is no thumbnail."""
    with _opened(path) as file:
        places = _first_places(file)
        return dataclasses.replace(_decode(file, places[0], path), has_more_pages=len(places) > 1)


def find_frames(path: Path) -> list[Place]:
    """Return the places of a stack's frames: all images of the first one's shape."""
    with _opened(path) as file:
        places = list(_places(file))
        shapes = [file.pages[index].shape for index, _ in places]
        frames = [place for place, shape in zip(places, shapes, strict=True) if shape == shapes[0]]
        if _is_cut(file):
            log.warning("%s is cut short: %d of its pages can be read.", path, len(places))
        if len(frames) < 2:
            return frames
        if len(frames) < len(places):
            log.warning("%s: left out %d pages of another size.", path, len(places) - len(frames))
        axes = file.series[0].get_axes(squeeze=True)
        if "C" in axes or len(set(axes) - set("YXS")) > 1:
            raise UserError(
                f"{path} has the axes {axes}, so its pages are not one frame after another. "
                "Save one channel and one slice as a stack."
            )
        return frames


def decode_frames(path: Path, places: Iterable[Place]) -> Iterator[Raster]:
    with _opened(path) as file:
        for place in places:
            yield _decode(file, place, path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except (UserError, OSError, MemoryError):
        raise
    except Exception as error:  # a damaged directory or stream can raise nearly anything
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


def _places(file: Any) -> Iterator[Place]:
    """Yield the place of each image, but for thumbnails, pyramids' levels and masks."""
    for index, page in enumerate(file.pages):
        if not (page.is_reduced or page.is_mask):
            count = page.imagedepth
            if _is_one_block(file):
                count = file.series[0].size // page.size
            yield from ((index, number) for number in range(count))


def _first_places(file: Any) -> list[Place]:
    return list(itertools.islice(_places(file), 2)) or [(0, 0)]


def _is_one_block(file: Any) -> bool:
    """Return whether only the first image has a page, and the others' pixels follow its own."""
    is_described = file.is_imagej or file.is_shaped
    return is_described and not file.pages.is_multipage and file.series[0].is_truncated


def _is_cut(file: Any) -> bool:
    """Return whether the last page points to a further one."""
    file.filehandle.seek(file.pages.next_page_offset)
    return any(file.filehandle.read(file.tiff.offsetsize))


def _bits(page: Any) -> int:
    return int(np.max(page.bitspersample))


def _orientation(page: Any) -> int:
    return valid_orientation(page.tags.valueof("Orientation"))


def _decode(file: Any, place: Place, path: Path) -> Raster:
    page = file.pages[place[0]]
    layers = page.imagedepth * math.ceil(page.samplesperpixel / 4)
    require_pixel_limit(page.imagelength * layers, page.imagewidth, path)
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends) > file.filehandle.size:
        raise UserError(f"{path} is cut short.")
    if page.photometric in _CHANNELS:
        raster = _interpret(_samples(file, page, place[1]), page, path)
    elif page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) and _bits(page) == 8:
        raster = _with_pillow(path, place[0])  # tifffile converts no colours
    else:
        raise UserError(f"{path} is in a colour space that is not read. Save it as RGB.")
    return dataclasses.replace(
        raster, orientation=_orientation(page), is_lossy=page.compression in _LOSSY
    )


def _samples(file: Any, page: Any, number: int) -> np.ndarray:
    """Return an image's samples as (H, W, samples), whether or not they are stored in planes."""
    if number >= page.imagedepth:
        file.filehandle.seek(page.dataoffsets[0] + number * page.nbytes)
        values, number = file.filehandle.read_array(file.byteorder + page.dtype.char, page.size), 0
    else:
        values = page.asarray(maxworkers=1)
    planes = values.reshape(page.shaped)[:, number]  # (planes, H, W, samples in a plane)
    return np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _with_pillow(path: Path, index: int) -> Raster:
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(path, formats=["TIFF"]) as image,
    ):
        image.seek(index)
        orientation = valid_orientation(image.getexif().get(ExifTags.Base.Orientation))
        raster = from_pillow(image)
    # Pillow has turned it upright. Only the two quarter turns are not their own inverse.
    stored = turn(raster.values, {6: 8, 8: 6}.get(orientation, orientation))
    return dataclasses.replace(raster, values=stored)


def _interpret(samples: np.ndarray, page: Any, path: Path) -> Raster:
    """Turn samples (H, W, samples) into grey, palette indices or RGB, as the page's tags say."""
    channels, bits = _CHANNELS[page.photometric], _bits(page)
    if samples.shape[2] < channels or (channels == 1 and samples.shape[2] > 2):
        raise UserError(
            f"{path} has {samples.shape[2]} channels, and does not say which are red, green and "
            "blue. Save it as RGB, or one channel as grey."
        )
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    white = 2**bits - 1 if samples.dtype.kind == "u" and bits <= 16 else None
    values = samples[..., :channels]
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = page.colormap.T  # of 16 bits, though some programs write 8
        palette = colours >> 8 if colours.max() > 255 else colours
        return Raster(values[..., 0], palette=palette.astype(np.uint8))

    is_inverted = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
    if white is None and is_inverted:
        raise UserError(f"{path} counts down from an unknown white. Save it as grey or RGB.")
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,) and samples.shape[2] > channels:
        alpha = samples[..., channels : channels + 1] / (white or 1)
        straight = values / np.where(alpha > 0, alpha, 1)
        values = (straight.round().clip(0, white) if white else straight).astype(samples.dtype)
    if white and channels == 1 and bits <= 8 and (bits < 8 or is_inverted):
        return Raster(values[..., 0], palette=grey_palette(white)[:: -1 if is_inverted else 1])
    if white and is_inverted:
        values = white - values
    if white and channels == 4:
        values = (values[..., :3] * (values[..., 3:] / white)).round().astype(samples.dtype)
    return Raster(values[..., 0] if channels == 1 else values, white)
