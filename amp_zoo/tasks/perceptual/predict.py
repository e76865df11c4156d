"""Restore a user's images: in memory, or as files for `mode=predict`."""

import logging
from pathlib import Path

from torch import Tensor

from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.task_types import Infer

log = logging.getLogger(__name__)


def predict_image(image: Tensor, infer: Infer) -> Tensor:
    """Return the restored image (3, H, W), in [0, 1]."""
    return infer({"image": to_float(image)[None]})[0].clamp(0, 1)


def predict_files(source: Path, folder: Path, infer: Infer, reader: ImageReader) -> int:
    """Write a PNG of the same size for each image at or below `source`, and return their number."""
    count = 0
    for file, name, pixels in reader.each_named(source):
        prediction = predict_image(pixels, infer)
        if not prediction.isfinite().all():
            log.warning("The result for %s is not finite everywhere.", file)
        write_png(folder / f"{name}.png", prediction)
        count += 1
    return count
