"""`Raster` and `Header`: what an image file stores, before it is turned, scaled or coloured."""

import dataclasses

import numpy as np
from PIL import Image

from amp_zoo.errors import UserError

MAX_PIXELS = 160_000_000  # of any image, frame, mask or flow; cameras reach 151 million

# For each EXIF orientation: whether to transpose, then to flip left to right, then top to bottom.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclasses.dataclass(frozen=True)
class Header:
    """What a file says of its first image, without being decoded."""

    size: tuple[int, int]  # height and width, as stored
    orientation: int = 1
    is_deep: bool = False  # more than 8 bits a channel
    has_more_pages: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        is_transposed = ORIENTATIONS[self.orientation][0]
        return (self.size[1], self.size[0]) if is_transposed else self.size


@dataclasses.dataclass(frozen=True)
class Raster:
    """One decoded image, with its values as they are stored. Alpha is already dropped."""

    values: np.ndarray  # (H, W) for grey levels or palette indices, or (H, W, 3) for RGB
    white: int | None = 255  # None for floats and for signed or 32-bit integers
    palette: np.ndarray | None = None  # uint8 (entries, 3)
    orientation: int = 1
    is_lossy: bool = False
    has_more_pages: bool = False
    fills_range: bool = False  # its 16 bits were stretched from fewer

    @property
    def states_its_white(self) -> bool:
        """Whether `white` is sure. Cameras put 10 or 12 bits into 16 without saying so."""
        return self.fills_range or self.white not in (None, 65535)


def require_pixel_limit(height: int, width: int, what: object) -> None:
    """Raise a UserError that names `what` if it has more than `MAX_PIXELS` pixels."""
    if height * width > MAX_PIXELS:
        raise UserError(f"{what} claims {width}×{height} pixels. The limit is {MAX_PIXELS:,}.")


def valid_orientation(tag: object) -> int:
    """Return an orientation tag's value, or 1 if it is missing or malformed."""
    return int(tag) if isinstance(tag, int) and tag in ORIENTATIONS else 1


def turn(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return stored values (H, W, ...) upright, as a contiguous array."""
    transposes, flips_columns, flips_rows = ORIENTATIONS[orientation]
    values = values.swapaxes(0, 1) if transposes else values
    flipped = values[:: -1 if flips_rows else 1, :: -1 if flips_columns else 1]
    # An axis of length 1 counts as contiguous even with a negative stride, which torch refuses.
    return flipped.copy() if orientation != 1 else np.ascontiguousarray(values)


def grey_palette(white: int) -> np.ndarray:
    """Return the palette of the grey levels 0 to `white`, for grey of fewer than 8 bits."""
    return np.linspace(0, 255, white + 1).round().astype(np.uint8)[:, None].repeat(3, 1)


def from_pillow(image: Image.Image, bits: int = 8) -> Raster:
    """Decode a Pillow image. `bits` is the file's depth, as Pillow stretches grey of 2 or 4."""
    if image.mode in ("P", "PA"):
        indices = np.array(image.getchannel(0) if image.mode == "PA" else image)
        entries = np.array(image.getpalette("RGB") or (), np.uint8).reshape(-1, 3)
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(entries)] = entries
        return Raster(indices, palette=palette)
    if image.mode == "1" or (image.mode == "L" and bits < 8):
        white = 1 if image.mode == "1" else 2**bits - 1
        return Raster(np.array(image.convert("L")) // (255 // white), palette=grey_palette(white))
    if image.mode.startswith(("I", "F")):  # Pillow's convert() would clip these at 255
        return Raster(np.array(image), None if image.mode == "F" else 65535)
    mode = "L" if image.mode in ("L", "LA") else "RGB"
    return Raster(np.array(image if image.mode == mode else image.convert(mode)))
