"""Write the image files that Pillow cannot."""

import struct
import zlib
from pathlib import Path

import numpy as np

_ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_raw_png(name, samples, bits, colour_type, is_interlaced=False, extra=b""):
    """Write samples (H, W, C) as the PNG specification lays them out, unfiltered."""
    passes = [samples[y::dy, x::dx] for y, x, dy, dx in _ADAM7] if is_interlaced else [samples]
    data = b""
    for row in (row for rows in passes if rows.size for row in rows):
        each_bit = (row.reshape(-1, 1) >> np.arange(bits)[::-1]) & 1
        data += b"\0" + np.packbits(each_bit.astype(np.uint8)).tobytes()
    height, width = samples.shape[:2]
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, is_interlaced)
    chunks = (
        chunk(b"IHDR", header) + extra + chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")
    )
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return Path(name)


def stored_as(upright, orientation):
    """Return the pixels (H, W, ...) that a file with this EXIF orientation stores."""
    return [
        *(upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]),
        *(upright.swapaxes(0, 1), np.rot90(upright), np.rot90(upright, 2).swapaxes(0, 1)),
        np.rot90(upright, -1),
    ][orientation - 1].copy()
