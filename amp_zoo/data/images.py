"""Read, resize and write pictures. In memory they are (3, H, W): uint8, or float in [0, 1]."""

import contextlib
import io
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import find_files, output_names
from amp_zoo.errors import UserError, require_path

IMAGE_SUFFIXES = frozenset(
    {
        ".bmp",
        ".jfif",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".pnm",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # not EPS, which Pillow executes
_DAMAGE = (
    OSError,
    EOFError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    Image.DecompressionBombError,
)
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# PNG chunks that may hold an orientation, transparency or an animation.
_CHUNKS_FOR_PILLOW = {b"eXIf", b"iTXt", b"tEXt", b"zTXt", b"tRNS", b"acTL"}
_LARGE_PNG_PIXELS = 200_000  # for fewer, starting FFmpeg's decoder is not worth it
MAX_PIXELS = 160_000_000  # of any picture, frame, mask or flow; cameras reach 151 million


def require_pixel_limit(height: int, width: int, what: object) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(f"{what} claims {width}×{height} pixels. The limit is {MAX_PIXELS:,}.")


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            require_pixel_limit(image.height, image.width, path)
            yield image
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not a picture, or its header is damaged.") from None
    except _DAMAGE as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}") from error


def stored_size(path: Path) -> tuple[int, int]:
    """Height and width, from the header alone, so before any EXIF turn."""
    with open_image(path) as image:
        return image.height, image.width


def read_image(path: Path, upright: bool = True) -> Tensor:
    """Return uint8 RGB, turned as its EXIF says. 16-bit values are scaled, and alpha is dropped."""
    with open_image(path) as stored:
        is_large = stored.height * stored.width >= _LARGE_PNG_PIXELS
        if is_large and stored.format == "PNG" and (pixels := _decode_plain_png(path)) is not None:
            return torch.from_numpy(pixels).permute(2, 0, 1)
        image = _turned(stored) if upright else stored
        if (stored.format, image.mode) == ("TIFF", "I"):
            raise UserError(f"{path} holds signed or 32-bit integers, so its white is unknown.")
        if image.mode.startswith(("I", "F")):  # Pillow's convert() would clip these at 255
            values, white = np.asarray(image), 1 if image.mode == "F" else 65535
            if not (values.min() >= 0 and values.max() <= white):
                raise UserError(f"{path} has values outside 0..{white}, so its white is unknown.")
            image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")  # a palette may hold transparency
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def _decode_plain_png(path: Path) -> np.ndarray | None:
    """Decode an 8-bit RGB PNG to (H, W, 3) with FFmpeg, which is faster at it than Pillow.

    Return None for any other PNG, and for a damaged one: Pillow then reads it, or names the fault.
    """
    content = path.read_bytes()
    chunks, position = [], 8  # after the signature, each chunk is a length, a type, data and a CRC
    while position < len(content):
        chunks.append(content[position + 4 : position + 8])
        position += 12 + int.from_bytes(content[position : position + 4])
    # In the header: 8 bits, RGB, the usual compression and filters, and no interlacing.
    is_plain = chunks[0] == b"IHDR" and content[24:29] == bytes([8, 2, 0, 0, 0])
    if not is_plain or chunks[-1] != b"IEND" or _CHUNKS_FOR_PILLOW.intersection(chunks):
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


def _turned(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`: it rewrites all tags, and fails on any that is malformed."""
    image.load()  # which turns a TIFF, and drops its tag
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def read_label_map(path: Path) -> Tensor:
    """Return the ids (H, W) of a grey or palette picture, as int32."""
    return torch.from_numpy(read_label_array(path).astype(np.int32))


def read_label_array(path: Path) -> np.ndarray:
    """Return the same ids in the dtype that they are stored in, which is quicker to look up."""
    with open_image(path) as stored:
        if stored.format == "JPEG":
            raise UserError(f"{path} is a JPEG, which blurs ids. Save label maps as PNG.")
        image = _turned(stored)
        if image.mode not in ("1", "L", "P") and not image.mode.startswith("I"):
            raise UserError(
                f"{path} is {image.mode}. A label map is grey or palette: ids, not colours."
            )
        return np.asarray(image)


def find_images(root: Path, key: str, broken: BrokenFiles) -> list[Path]:
    """The pictures at or below `root`, the value of the config key `key`. There must be some."""
    files = find_files(require_path(root, key), IMAGE_SUFFIXES)
    if not files:
        raise UserError(f"{key}: {root} holds no picture ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    broken.check_early(files, stored_size)
    return files


def named_images(
    source: Path, broken: BrokenFiles, read: Callable[[Path], Tensor] = read_image
) -> Iterator[tuple[Path, Path, Tensor]]:
    """For `input=`: each picture's file, the name of its outputs, and its pixels."""
    for file, name in output_names(find_images(source, "input", broken), source).items():
        with broken.skippable():
            yield file, name, read(file)


def write_png(path: Path, picture: Tensor) -> None:
    if picture.is_floating_point():
        picture = to_uint8(picture)
    content = io.BytesIO()
    Image.fromarray(picture.permute(1, 2, 0).squeeze(2).numpy()).save(content, "PNG")
    write_output(path, content.getvalue())


def write_output(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def to_float(pictures: Tensor) -> Tensor:
    return pictures / 255


def to_uint8(pictures: Tensor) -> Tensor:
    return (pictures.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def histogram(values: Tensor, bins: int) -> Tensor:
    """Count the integers 0 to `bins` − 1 along the last axis. `bincount` would wait for a GPU."""
    counts = torch.zeros(*values.shape[:-1], bins, dtype=torch.int64, device=values.device)
    return counts.scatter_add_(-1, values.long(), counts.new_ones(()).expand_as(values))


def resize(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (..., C, H, W) bilinearly, without aliasing."""
    return transforms.resize(pictures, list(size), antialias=True)


def shrink(pictures: Tensor, max_side: int | None) -> Tensor:
    """Scale (..., C, H, W) down, if need be, until neither side is longer than `max_side`."""
    size = pictures.shape[-2:]
    if max_side is None or max(size) <= max_side:
        return pictures
    return resize(pictures, tuple(max(1, round(side * max_side / max(size))) for side in size))
