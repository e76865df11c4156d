"""Restore a user's images and videos: in memory, or as files for `mode=predict`."""

from pathlib import Path

from torch import Tensor

from amp_zoo.data.images import to_float, write_png
from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.support.predicting import FilePredictor, Result
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer


def predict_image(image: Tensor, infer: Infer, name: object = "the image") -> Tensor:
    """Return the restored image (3, H, W), in [0, 1]. `name` is for an error."""
    restored = infer({"image": to_float(image)[None]})[0]
    require_finite(restored, name)
    return restored.clamp(0, 1)


class RestoringPredictor(FilePredictor):
    """Writes a PNG of the same size for each image, and a restored movie for each video."""

    def __init__(
        self, task: Task, source: Path, folder: Path, white_level: float | None, infer: Infer
    ) -> None:
        super().__init__(task, source, folder, white_level)
        self._infer = infer

    def predict(self, image: Tensor, origin: object) -> Result:
        restored = predict_image(image, self._infer, origin)
        return Result(restored, lambda name: write_png(self.folder / f"{name}.png", restored))
