"""Segment image files, for `mode=predict`."""

import logging
from pathlib import Path

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.task import Infer
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.data.datasets import network_image
from amp_zoo.tasks.domain_adaptation.model import predicted_classes
from amp_zoo.tasks.domain_adaptation.visualise import overlay, write_labels

log = logging.getLogger(__name__)


def predict_files(
    source: Path, folder: Path, infer: Infer, config: DataConfig, broken: BrokenFiles
) -> int:
    """Write a label map and an overlay for each image, at its size. Return the number of images."""
    count = 0
    for file, name, image in ImageReader(broken, config.white_level).each_named(source):
        logits = infer({"pixels": network_image(image, config)[None]})["student"]
        if not logits.isfinite().all():
            log.warning("The scores for %s are not finite everywhere.", file)
        labels = predicted_classes(logits, image.shape[1:])
        write_labels(folder / "labels" / f"{name}.png", labels)
        write_png(folder / "overlays" / f"{name}.png", overlay(to_float(image), labels))
        count += 1
    return count
