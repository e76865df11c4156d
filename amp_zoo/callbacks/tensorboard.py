"""Log to TensorBoard. Every precision writes the same tags at the same steps, so runs overlay."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from amp_zoo.callbacks.scalars import ScalarLogger, evaluation_scalars
from amp_zoo.engine.callback import Run
from amp_zoo.engine.inference import Evaluation
from amp_zoo.runs.config import RunConfig
from amp_zoo.settings.trees import flatten

MAX_IMAGE_PIXELS = 300_000  # each evaluation adds its images to the event file, for good


class TensorBoard(ScalarLogger):
    def __init__(self, config: RunConfig) -> None:
        self._config = config

    def on_start(self, run: Run) -> None:
        # What a killed run logged after its last checkpoint is about to be logged again.
        purge_step = run.steps + 1 if run.is_resumed else None
        self._writer = SummaryWriter(str(run.folder), purge_step=purge_step, flush_secs=10)
        self._write_hparams(run.folder.name)

    def after_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        write_evaluation(self._writer, evaluation, run.task.primary_metric, run.steps)

    def before_save(self, run: Run) -> None:
        self._writer.flush()

    def on_end(self, run: Run) -> None:
        self._writer.close()

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def _write_hparams(self, run_name: str) -> None:
        """Show the config in the HParams tab. `add_hparams` would put it in a run of its own."""
        values = {
            key.removesuffix(".name") if key.count(".") == 1 else key: _as_cell(value)
            for key, value in flatten(self._config.to_dict()).items()
            if value is not None
        }
        assert self._writer.file_writer is not None
        self._writer.file_writer.add_summary(hparams_pb(values, trial_id=run_name))


def write_evaluation(
    writer: SummaryWriter, evaluation: Evaluation, primary_metric: str | None, step: int
) -> None:
    """Log an evaluation's metrics and images."""
    for tag, value in evaluation_scalars(evaluation, primary_metric).items():
        writer.add_scalar(tag, value, step)
    for tag, image in evaluation.images.items():
        writer.add_image(tag, _bounded(image.nan_to_num()), step)


def _bounded(image: Tensor) -> Tensor:
    """Shrink an image (C, H, W) to at most `MAX_IMAGE_PIXELS`."""
    size = image.shape[-2:]
    if math.prod(size) <= MAX_IMAGE_PIXELS:
        return image
    scale = math.sqrt(MAX_IMAGE_PIXELS / math.prod(size))
    height, width = (max(1, int(side * scale)) for side in size)
    return F.adaptive_avg_pool2d(image.float(), (height, width)).to(image.dtype)


def _as_cell(value: object) -> float | str:
    return value if isinstance(value, int | float) else str(value)
