"""Read, resize and write images. In memory they are (3, H, W): uint8, or float in [0, 1]."""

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
_TRANSPOSES = {  # by EXIF orientation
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
MAX_PIXELS = 160_000_000  # of any image, frame, mask or flow; cameras reach 151 million


def require_pixel_limit(height: int, width: int, what: object) -> None:
    """Raise a UserError that names `what` if it has more than `MAX_PIXELS` pixels."""
    if height * width > MAX_PIXELS:
        raise UserError(f"{what} claims {width}×{height} pixels. The limit is {MAX_PIXELS:,}.")


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image with Pillow. A damaged or oversized file raises a UserError that names it."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            require_pixel_limit(image.height, image.width, path)
            yield image
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not an image, or its header is damaged.") from None
    except _DAMAGE as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}") from error


def stored_size(path: Path) -> tuple[int, int]:
    """Return the height and width in the header, so before any EXIF rotation."""
    with open_image(path) as image:
        return image.height, image.width


def read_image(path: Path, upright: bool = True) -> Tensor:
    """Return uint8 RGB, rotated as its EXIF says. 16-bit values are scaled; alpha is dropped."""
    with open_image(path) as stored:
        is_large = stored.height * stored.width >= _LARGE_PNG_PIXELS
        if is_large and stored.format == "PNG" and (pixels := _decode_plain_png(path)) is not None:
            return torch.from_numpy(pixels).permute(2, 0, 1)
        image = _upright(stored) if upright else stored
        if (stored.format, image.mode) == ("TIFF", "I"):
            raise UserError(f"{path} holds signed or 32-bit integers, so its white is unknown.")
        if image.mode.startswith(("I", "F")):  # Pillow's convert() would clip these at 255
            values, white = np.asarray(image), 1 if image.mode == "F" else 65535
            if not (values.min() >= 0 and values.max() <= white):
                raise UserError(f"{path} has values outside 0..{white}, so its white is unknown.")
            image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
        elif image.mode == "P":
            image = image.convert("RGBA")  # a palette may hold transparency
        if image.mode != "RGB":  # else convert() would only copy it
            image = image.convert("RGB")
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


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


def _upright(image: Image.Image) -> Image.Image:
    """Apply the image's EXIF orientation.

    `ImageOps.exif_transpose` would rewrite all tags, and fail on any that is malformed.
    """
    image.load()  # which rotates a TIFF, and drops its tag
    transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def read_label_map(path: Path) -> Tensor:
    """Return the ids (H, W) of a grey or palette image, as int32."""
    return torch.from_numpy(read_label_array(path).astype(np.int32))


def read_label_array(path: Path) -> np.ndarray:
    """Return a label map's ids in their stored dtype, which is quicker to look up."""
    with open_image(path) as stored:
        if stored.format == "JPEG":
            raise UserError(f"{path} is a JPEG, which blurs ids. Save label maps as PNG.")
        image = _upright(stored)
        if image.mode not in ("1", "L", "P") and not image.mode.startswith("I"):
            raise UserError(
                f"{path} is {image.mode}. A label map is grey or palette: ids, not colours."
            )
        return np.asarray(image)


def find_images(root: Path, key: str, broken: BrokenFiles) -> list[Path]:
    """Return the images at or below `root`. With none, the error names the config `key`."""
    files = find_files(require_path(root, key), IMAGE_SUFFIXES)
    if not files:
        raise UserError(f"{key}: {root} holds no image ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    broken.check_early(files, stored_size)
    return files


def named_images(
    source: Path, broken: BrokenFiles, read: Callable[[Path], Tensor] = read_image
) -> Iterator[tuple[Path, Path, Tensor]]:
    """Yield the file, output name and pixels of each image that `input=` names."""
    for file, name in output_names(find_images(source, "input", broken), source).items():
        with broken.skippable():
            yield file, name, read(file)


def write_png(path: Path, image: Tensor) -> None:
    """Write an image (3, H, W) or (1, H, W): uint8, or float in [0, 1]."""
    if image.is_floating_point():
        image = to_uint8(image)
    content = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(content, "PNG")
    write_output(path, content.getvalue())


def write_output(path: Path, content: bytes) -> None:
    """Write a file and make its folders. A failure raises a UserError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [0, 1]."""
    return images / 255


def to_uint8(images: Tensor) -> Tensor:
    """Round floats in [0, 1] to uint8. Other values are clamped, and NaN becomes 0."""
    return (images.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def histogram(values: Tensor, bins: int) -> Tensor:
    """Count the integers 0 to `bins` − 1 along the last axis. `bincount` would wait for a GPU."""
    counts = torch.zeros(*values.shape[:-1], bins, dtype=torch.int64, device=values.device)
    return counts.scatter_add_(-1, values.long(), counts.new_ones(()).expand_as(values))


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (..., C, H, W) bilinearly, without aliasing."""
    return transforms.resize(images, list(size), antialias=True)


def shrink(images: Tensor, max_side: int | None) -> Tensor:
    """Scale (..., C, H, W) down, if need be, until neither side is longer than `max_side`."""
    size = images.shape[-2:]
    if max_side is None or max(size) <= max_side:
        return images
    return resize(images, tuple(max(1, round(side * max_side / max(size))) for side in size))
