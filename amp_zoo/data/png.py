"""Decode a PNG of any layout. FFmpeg takes over where Pillow is slow, or would lose bits."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from PIL import Image, PngImagePlugin

from amp_zoo.data.raster import Raster, decode_16_bits, from_pillow

MAX_METADATA_BYTES = 256 * 2**20  # of text or of a colour profile, once it is inflated
_LARGE_PIXELS = 200_000  # for fewer, starting FFmpeg's decoder is not worth it
_BIT_DEPTH = 24  # its place in the file
_TEXT_CHUNKS = (b"iTXt", b"tEXt", b"zTXt")
_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")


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
    if bits == 16 and image.mode in ("LA", "RGB", "RGBA"):
        if image.tell() > 0:
            raise ValueError("16-bit colour is not read from an animation. Save a TIFF stack.")
        image.load()  # Pillow notices damage that FFmpeg passes over
        values = decode_16_bits(path.read_bytes(), "png")
        return Raster(values[..., :3] if values.shape[2] > 2 else values[..., 0], 65535)
    if image.height * image.width >= _LARGE_PIXELS and image.mode == "RGB":
        pixels = decode_plain(path)
        if pixels is not None:
            return Raster(pixels)
    return from_pillow(image, bits)


def decode_plain(path: Path) -> np.ndarray | None:
    """Decode an 8-bit RGB PNG to (H, W, 3) with FFmpeg, which is faster at it than Pillow.

    Return None for any other PNG, and for a damaged one: Pillow then reads it, or names the fault.
    """
    content = path.read_bytes()
    chunks = [kind for kind, _ in _chunks(io.BytesIO(content))]
    # In the header: 8 bits, RGB, the usual compression and filters, and no interlacing.
    is_plain = chunks[0] == b"IHDR" and content[_BIT_DEPTH:29] == bytes([8, 2, 0, 0, 0])
    needs_pillow = {b"eXIf", b"tRNS", b"acTL", *_TEXT_CHUNKS}.intersection(chunks)
    if not is_plain or chunks[-1] != b"IEND" or needs_pillow:
        return None
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
    try:
        (frame,) = decoder.decode(av.Packet(content))
    except (av.FFmpegError, ValueError):
        return None
    pixels = np.ascontiguousarray(frame.to_ndarray())
    # If the data ends early, FFmpeg leaves the last rows black and does not complain.
    return pixels if pixels[-1].any() else None


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yield each chunk's type and the start of its data."""
    position = 8  # after the signature, each chunk is a length, a type, data and a CRC
    while file.seek(position) and (head := file.read(32)):
        yield head[4:8], head[8:]
        position += 12 + int.from_bytes(head[:4])
