"""Read and write flow files: Middlebury `.flo`, KITTI `.png` and `.pfm`.

Readers return float32 (2, H, W) in pixels, with NaN where the flow is unknown.
"""

import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from amp_zoo.data.decoding import decode
from amp_zoo.data.images import write_output
from amp_zoo.data.raster import MAX_PIXELS, require_pixel_limit
from amp_zoo.errors import UserError

FLOW_SUFFIXES = (".flo", ".png", ".pfm")

_FLO_HEADER = struct.Struct("<4sii")
_LARGEST_FILE = 3 * 4 * MAX_PIXELS + 100  # a .pfm with its header
_FLO_TAG = b"PIEH"
_UNKNOWN_ABOVE, _UNKNOWN_WRITTEN = 1e9, 1e10
_PFM_HEADER = re.compile(rb"(P[Ff])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?[\d.]+(?:[eE][-+]?\d+)?)\r?\s")


def read_flow(path: Path) -> Tensor:
    """Read a flow (2, H, W), in the format that the file's suffix names."""
    if path.suffix.lower() == ".png":
        return _read_kitti(path)
    parser = {".flo": _parse_flo, ".pfm": _parse_pfm}[path.suffix.lower()]
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UserError(f"{path} is larger than a flow of {MAX_PIXELS:,} pixels, the limit.")
        flow = parser(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return flow.where((flow.abs() <= _UNKNOWN_ABOVE).all(0), torch.nan)


def write_flo(path: Path, flow: Tensor) -> None:
    """Write a flow (2, H, W) as a `.flo` file. Pixels that are not finite are marked unknown."""
    _, height, width = flow.shape
    values = flow.where(flow.isfinite().all(0), _UNKNOWN_WRITTEN).permute(1, 2, 0).numpy()
    write_output(path, _FLO_HEADER.pack(_FLO_TAG, width, height) + values.astype("<f4").tobytes())


def _parse_flo(content: bytes, path: Path) -> Tensor:
    if len(content) < _FLO_HEADER.size or not content.startswith(_FLO_TAG):
        raise UserError(f"{path} is not a .flo file: it does not start with PIEH and a size.")
    _, width, height = _FLO_HEADER.unpack_from(content)
    return _floats(content[_FLO_HEADER.size :], "<f4", (height, width, 2), path)


def _parse_pfm(content: bytes, path: Path) -> Tensor:
    header = _PFM_HEADER.match(content[:100])
    if header is None:
        raise UserError(
            f"{path} is not a .pfm file: it does not start with PF, a size and a scale."
        )
    kind, width, height, scale = header.groups()
    if kind == b"Pf":
        raise UserError(f"{path} has one channel, like a disparity map. A flow has three.")
    dtype = "<f4" if scale.startswith(b"-") else ">f4"
    return _floats(content[header.end() :], dtype, (int(height), int(width), 3), path)[:2].flip(1)


def _floats(content: bytes, dtype: str, shape: tuple[int, int, int], path: Path) -> Tensor:
    """Decode floats (H, W, C) to (C, H, W), checking the header's size before allocating."""
    height, width, channels = shape
    require_pixel_limit(height, width, path)
    if min(shape) < 1 or len(content) != 4 * height * width * channels:
        raise UserError(
            f"{path} claims {width}×{height} pixels but has {len(content)} bytes of them."
        )
    values = np.frombuffer(content, dtype).astype(np.float32).reshape(shape)
    return torch.from_numpy(values).permute(2, 0, 1)


def _read_kitti(path: Path) -> Tensor:
    raster = decode(path)
    if raster.white != 65535 or raster.values.ndim != 3:
        raise UserError(f"{path} is not a KITTI flow: it must be a 16-bit RGB PNG.")
    pixels = torch.from_numpy(raster.values.astype(np.float32)).permute(2, 0, 1)
    return ((pixels[:2] - 2**15) / 64).where(pixels[2] > 0, torch.nan)
