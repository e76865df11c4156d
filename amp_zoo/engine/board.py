"""TensorBoard. Every precision writes the same tags at the same steps, so runs overlay."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from amp_zoo.engine import ranks
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.inference import Evaluation
from amp_zoo.engine.shadow import Shadow
from amp_zoo.engine.step import StepResult
from amp_zoo.settings import flatten


class _Mute:
    """The writer of all ranks but the first."""

    file_writer = None

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    add_scalar = add_image = flush = close = __init__


class Board:
    def __init__(self, folder: Path, resumed_at: int | None = None) -> None:
        # What a killed run logged after its last checkpoint is about to be logged again.
        purge_step = None if resumed_at is None else resumed_at + 1
        writer = SummaryWriter if ranks.is_first() else _Mute
        self._writer: Any = writer(str(folder), purge_step=purge_step, flush_secs=10)
        self._name = folder.name

    def add_step(
        self,
        done: int,
        result: StepResult,
        learning_rates: Mapping[str, Sequence[float]],
        skipped: int,
        seconds: float,
    ) -> None:
        scalars = {
            "loss/total": sum(result.losses.values()),
            **{f"loss/{name}": value for name, value in result.losses.items()},
            **{f"learning_rate/{name}": rates[0] for name, rates in learning_rates.items()},
            **{f"gradient_norm/{name}": norm for name, norm in result.gradient_norms.items()},
            "amp/loss_scale": result.scale,
            "amp/skipped_steps": skipped,
            "time/step_seconds": seconds,
        }
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, done)

    def add_shadow(self, done: int, shadow: Shadow) -> None:
        self._writer.add_scalar("shadow/gradient_cosine", shadow.gradient_cosine, done)
        for name, error in shadow.loss_errors.items():
            self._writer.add_scalar(f"shadow/loss_error/{name}", error, done)

    def add_hparams(self, config: RunConfig) -> None:
        """Into this run: `SummaryWriter.add_hparams` would make a second, without its curves."""
        values = {
            key.removesuffix(".name") if key.count(".") == 1 else key: _as_cell(value)
            for key, value in flatten(config.to_dict()).items()
            if value is not None
        }
        if self._writer.file_writer is not None:
            self._writer.file_writer.add_summary(hparams_pb(values, trial_id=self._name))

    def add_evaluation(self, done: int, evaluation: Evaluation, primary: str | None) -> None:
        if primary in evaluation.metrics:  # capitals sort first, also among the HParams columns
            self._writer.add_scalar(f"Score/{primary}", evaluation.metrics[primary], done)
        for name, value in evaluation.metrics.items():
            self._writer.add_scalar(f"metrics/{name}", value, done)
        for name, picture in evaluation.pictures.items():
            self._writer.add_image(name, picture.nan_to_num(), done)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _as_cell(value: object) -> float | str:
    return value if isinstance(value, int | float) else str(value)
