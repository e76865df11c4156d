"""Segment a user's images and videos: in memory, or as files for `mode=predict`."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from amp_zoo.data.images import to_float, write_png
from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.support.predicting import FilePredictor, Result
from amp_zoo.engine.task import Task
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


class SegmentingPredictor(FilePredictor):
    """Writes a label map and an overlay for each image. A video's table has each class's area."""

    def __init__(
        self,
        task: Task,
        source: Path,
        folder: Path,
        config: DataConfig,
        class_names: Sequence[str],
        infer: Infer,
    ) -> None:
        super().__init__(task, source, folder, config.white_level)
        self.columns, self._config, self._infer = class_names, config, infer

    def predict(self, image: Tensor, origin: object) -> Result:
        labels = predict_classes(image, self._infer, self._config, origin)
        picture = overlay(to_float(image), labels)

        def write_files(name: Path) -> None:
            write_labels(self.folder / "labels" / f"{name}.png", labels)
            write_png(self.folder / "overlays" / f"{name}.png", picture)

        counts = labels.flatten().bincount(minlength=len(self.columns)).tolist()
        return Result(picture, write_files, [[round(x / labels.numel(), 5) for x in counts]])
