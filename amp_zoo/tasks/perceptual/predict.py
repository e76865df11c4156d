"""`mode=predict`: restore a user's images."""

import logging
from pathlib import Path

from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.task import Infer

log = logging.getLogger(__name__)


def predict_files(source: Path, folder: Path, infer: Infer, reader: ImageReader) -> int:
    """Write a PNG of the same size for each image at or below `source`, and return their number."""
    count = 0
    for file, name, pixels in reader.each_named(source):
        prediction = infer({"image": to_float(pixels)[None]})[0]
        if not prediction.isfinite().all():
            log.warning("The result for %s is not finite everywhere.", file)
        write_png(folder / f"{name}.png", prediction)
        count += 1
    return count
