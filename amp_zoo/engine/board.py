"""TensorBoard. Every precision writes the same tags at the same steps, so runs overlay."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from amp_zoo.engine.inference import Evaluation
from amp_zoo.engine.step import StepResult


class Board:
    def __init__(self, folder: Path, resumed_at: int | None = None) -> None:
        # What a killed run logged after its last checkpoint is about to be logged again.
        purge_step = None if resumed_at is None else resumed_at + 1
        self._writer = SummaryWriter(str(folder), purge_step=purge_step, flush_secs=10)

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

    def add_evaluation(self, done: int, evaluation: Evaluation) -> None:
        for name, value in evaluation.metrics.items():
            self._writer.add_scalar(f"metrics/{name}", value, done)
        for name, picture in evaluation.pictures.items():
            self._writer.add_image(name, picture, done)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
