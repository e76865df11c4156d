"""`mode=predict`: restore a user's images."""

import logging
from pathlib import Path

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.images import named_images, to_float, write_png
from amp_zoo.engine.task import Infer

log = logging.getLogger(__name__)


def predict_files(source: Path, folder: Path, infer: Infer, broken: BrokenFiles) -> int:
    """Write a PNG of the same size for each image at or below `source`, and return their number."""
    count = 0
    for file, name, pixels in named_images(source, broken):
        prediction = infer({"image": to_float(pixels)[None]})[0]
        if not prediction.isfinite().all():
            log.warning("The result for %s is not finite everywhere.", file)
        write_png(folder / f"{name}.png", prediction)
        count += 1
    return count
