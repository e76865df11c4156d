"""Restore a user's images: in memory, or as files for `mode=predict`."""

from pathlib import Path

from torch import Tensor

from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.task_types import Infer


def predict_image(image: Tensor, infer: Infer, name: object = "the image") -> Tensor:
    """Return the restored image (3, H, W), in [0, 1]. `name` is for an error."""
    restored = infer({"image": to_float(image)[None]})[0]
    require_finite(restored, name)
    return restored.clamp(0, 1)


def predict_files(source: Path, folder: Path, infer: Infer, reader: ImageReader) -> int:
    """Write a PNG of the same size for each image at or below `source`, and return their number."""
    count = 0
    for file, name, pixels in reader.each_named(source):
        write_png(folder / f"{name}.png", predict_image(pixels, infer, file))
        count += 1
    return count
