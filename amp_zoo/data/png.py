"""Decode a PNG of any layout. libpng takes over where Pillow is slow, or would lose bits."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import imagecodecs
from PIL import Image, PngImagePlugin

from amp_zoo.data.raster import Raster, from_pillow

MAX_METADATA_BYTES = 256 * 2**20  # of text or of a colour profile, once it is inflated
_BIT_DEPTH = 24  # its place in the file
_TEXT_CHUNKS = (b"iTXt", b"tEXt", b"zTXt")
_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")

# At each read, libpng would remark on interlacing and on colour profiles, which are not used.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


@contextlib.contextmanager
def large_metadata_allowed() -> Iterator[None]:
    """Lift Pillow's limit of 1 MB for a text chunk, which an editor's history soon passes."""
    before = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES
    try:
        yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = before


def bit_depth(path: Path) -> int:
    with path.open("rb") as file:
        return file.read(_BIT_DEPTH + 1)[_BIT_DEPTH]


def may_have_orientation(path: Path) -> bool:
    """Return whether a chunk could hold an orientation. To look, Pillow decodes all pixels."""
    with path.open("rb") as file:
        return any(
            kind == b"eXIf" or (kind in _TEXT_CHUNKS and start.startswith(_ORIENTATION_KEYWORDS))
            for kind, start in _chunks(file)
        )


def decode(path: Path, image: Image.Image) -> Raster:
    """Decode the PNG at `path`, which Pillow has opened as `image`."""
    bits = bit_depth(path)
    is_deep_colour = bits == 16 and image.mode in ("LA", "RGB", "RGBA")  # Pillow keeps 8 bits
    if is_deep_colour and image.tell() > 0:
        raise ValueError("16-bit colour is not read from an animation. Save a TIFF stack.")
    # libpng takes 0.4 to 0.75 of Pillow's time for the frames of GTA5, Sintel and KITTI.
    if is_deep_colour or (image.mode == "RGB" and image.tell() == 0):
        values = imagecodecs.png_decode(path.read_bytes())
        return Raster(values[..., :3] if values.shape[2] > 2 else values[..., 0], 2**bits - 1)
    return from_pillow(image, bits)


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield each chunk's type and the start of its data."""
    position = 8  # after the signature, each chunk is a length, a type, data and a CRC
    while file.seek(position) and (head := file.read(32)):
        yield head[4:8], head[8:]
        position += 12 + int.from_bytes(head[:4])
