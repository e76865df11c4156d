"""Segment a user's images: in memory, or as files for `mode=predict`."""

from pathlib import Path

from torch import Tensor

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import to_float, write_png
from amp_zoo.data.reader import ImageReader
from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.task_types import Infer
from amp_zoo.networks.any_size import is_symbolic, larger, resize_antialiased, scale_side
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.data.datasets import network_image
from amp_zoo.tasks.domain_adaptation.segmentation import predicted_classes
from amp_zoo.tasks.domain_adaptation.visualise import overlay, write_labels


def predict_classes(
    image: Tensor, infer: Infer, config: DataConfig, name: object = "the image"
) -> Tensor:
    """Return the class ids (H, W) of an image (3, H, W). `name` is for an error."""
    logits = infer({"pixels": _network_batch(image, config)})["student"]
    require_finite(logits, name)
    return predicted_classes(logits, image.shape[1:])


def _network_batch(image: Tensor, config: DataConfig) -> Tensor:
    """Return `network_image` as a batch of one, also for a size that is being exported."""
    height, width = size = image.shape[1:]
    if not is_symbolic(size):
        return network_image(image, config)[None]
    rows, columns = config.size
    covering = [
        larger(rows, scale_side(height, columns, width)),
        larger(columns, scale_side(width, rows, height)),
    ]
    return resize_antialiased(image[None], covering)


def predict_files(
    source: Path, folder: Path, infer: Infer, config: DataConfig, broken: BrokenFiles
) -> int:
    """Write a label map and an overlay for each image, at its size. Return the number of images."""
    count = 0
    for file, name, image in ImageReader(broken, config.white_level).each_named(source):
        labels = predict_classes(image, infer, config, file)
        write_labels(folder / "labels" / f"{name}.png", labels)
        write_png(folder / "overlays" / f"{name}.png", overlay(to_float(image), labels))
        count += 1
    return count
