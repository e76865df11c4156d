"""Decode the strips or tiles of a TIFF whose codec tifffile lacks.

Pillow has the codecs, but knows few layouts. LZW and its kin compress bytes, whatever those stand
for. So Pillow gets the same strips as an 8-bit grey image, and its bytes are turned into samples.
"""

import io
import itertools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from tifffile import COMPRESSION, PHOTOMETRIC, PREDICTOR

from amp_zoo.data.raster import require_pixel_limit

_BYTE_CODECS = frozenset(
    {COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD}
    | {COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE}
)
_PREDICTORS = (PREDICTOR.NONE, PREDICTOR.HORIZONTAL, PREDICTOR.FLOATINGPOINT)


def can_read(page: Any) -> bool:
    if page.imagedepth > 1 or page.dtype is None or not isinstance(page.bitspersample, int):
        return False
    is_known = page.dtype.kind in "bu" or page.bitspersample == 8 * page.dtype.itemsize
    return is_known and page.compression in _BYTE_CODECS and page.predictor in _PREDICTORS


def read_samples(file: Any, page: Any, path: Path) -> np.ndarray:
    """Return a page's samples as (H, W, samples)."""
    plane_count, _, height, width, channels = page.shaped
    # A strip is a tile of the image's width. Tiles are padded at the edges, and strips are not.
    tile_height, tile_width = page.tile if page.is_tiled else (height, width)
    down, across = math.ceil(height / tile_height), math.ceil(width / tile_width)
    require_pixel_limit(down * tile_height, across * tile_width, path)
    shape = (down * across * tile_height, math.ceil(tile_width * channels * page.bitspersample / 8))

    segments = []
    for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True):
        file.filehandle.seek(offset)
        segments.append(file.filehandle.read(count))
    planes, count = [], len(segments) // plane_count
    for start in range(0, plane_count * count, count):
        rows = _decompress(segments[start : start + count], shape, page)
        values = _samples_of_rows(rows, tile_width, channels, page, file.byteorder)
        tiles = values.reshape(down, across, tile_height, tile_width, channels).swapaxes(1, 2)
        planes.append(tiles.reshape(down * tile_height, -1, channels)[:height, :width])
    return np.concatenate(planes, axis=2)


def _decompress(segments: Sequence[bytes], shape: tuple[int, int], page: Any) -> np.ndarray:
    """Return the bytes (rows, bytes in a row) of one plane's segments, one below the other."""
    sizes = list(map(len, segments))
    *offsets, end = itertools.accumulate(sizes, initial=8)  # they follow the file's header
    tags = {
        Tag.ImageWidth: [shape[1]],
        Tag.ImageLength: [shape[0]],
        Tag.BitsPerSample: [8],
        Tag.Compression: [page.compression],
        Tag.PhotometricInterpretation: [PHOTOMETRIC.MINISBLACK],
        Tag.FillOrder: [page.fillorder],
        Tag.StripOffsets: offsets,
        Tag.RowsPerStrip: [page.tilelength if page.is_tiled else page.rowsperstrip],
        Tag.StripByteCounts: sizes,
    }
    content = b"".join([struct.pack("<2sHI", b"II", 42, end), *segments, _directory(tags, end)])
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # it would count bytes as pixels
    try:
        with Image.open(io.BytesIO(content), formats=["TIFF"]) as image:
            return np.array(image)
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _directory(tags: dict[Any, list[int]], position: int) -> bytes:
    """Pack tags of 32-bit integers, for this position in a file. Lists follow the entries."""
    entries, lists, lists_at = b"", b"", position + 2 + 12 * len(tags) + 4
    for tag, values in tags.items():
        value = values[0] if len(values) == 1 else lists_at + len(lists)
        entries += struct.pack("<HHII", tag, 4, len(values), value)
        lists += struct.pack(f"<{len(values)}I", *values)
    return struct.pack("<H", len(tags)) + entries + bytes(4) + lists


def _samples_of_rows(
    rows: np.ndarray, width: int, channels: int, page: Any, byte_order: str
) -> np.ndarray:
    """Turn rows of bytes into samples (rows, width, channels), and undo the predictor."""
    dtype, bits = page.dtype, page.bitspersample
    if bits != 8 * dtype.itemsize:  # packed, with the highest bit first
        each_bit = np.unpackbits(rows, axis=1, count=width * channels * bits)
        weights = 2 ** np.arange(bits, dtype=f"u{dtype.itemsize}")[::-1]
        return each_bit.reshape(len(rows), width, channels, bits) @ weights
    if page.predictor == PREDICTOR.FLOATINGPOINT:
        # A row has all highest bytes, then all next ones, each less the one a pixel before.
        rows = rows.reshape(len(rows), -1, channels).cumsum(axis=1, dtype=np.uint8)
        rows = np.ascontiguousarray(rows.reshape(len(rows), dtype.itemsize, -1).swapaxes(1, 2))
        byte_order = ">"
    unsigned = np.dtype(f"u{dtype.itemsize}")
    values = rows.view(byte_order + unsigned.char).reshape(len(rows), width, channels)
    if page.predictor == PREDICTOR.HORIZONTAL:
        values = values.cumsum(axis=1, dtype=unsigned)
    return values.astype(unsigned).view(dtype)
