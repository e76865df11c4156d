"""Run a task without gradients, in the run's precision, and score it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo import broken_files
from amp_zoo.engine import ranks
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.task import Samples, Task
from amp_zoo.errors import UserError
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.tensors import map_tensors, upcast

PICTURED_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    pictures: dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Inference:
    task: Task
    policy: Policy
    check_for_stop: Callable[[], None]

    def __call__(self, batch: Any, function: Callable[[Any], Any] | None = None, /) -> Any:
        self.check_for_stop()
        if self.task.training:
            self.task.eval()
        # Samples differ in size, and each size would be compiled anew.
        with torch.no_grad(), self.policy.autocast(), torch.compiler.set_stance("force_eager"):
            outputs = (function or self.task)(self.policy.place(batch, self.task.network_inputs))
        return map_tensors(Tensor.cpu, upcast(outputs))

    @torch.no_grad()
    def evaluate(self, samples: Samples, workers: int) -> Evaluation:
        """Score each sample once. No seed enters, so that all runs meet the same samples."""
        if len(samples) == 0:
            return Evaluation({}, {})
        shares = ranks.gather(lambda: self._score_own_share(samples, workers))
        scored = [row for _, row in sorted(collections.ChainMap(*shares).items())]
        if not scored:
            raise UserError(f"No validation sample can be read. {broken_files.reasons()[-1]}")
        metrics = self.task.summarize([measurement for measurement, _ in scored])
        pictures = {name: picture for _, own in scored for name, picture in own.items()}
        return Evaluation({name: float(value) for name, value in metrics.items()}, pictures)

    def _score_own_share(
        self, samples: Samples, workers: int
    ) -> dict[int, tuple[Any, dict[str, Tensor]]]:
        """By index, a measurement and any pictures."""
        count, scored = len(samples), {}
        pictured = {i * (count - 1) // (PICTURED_SAMPLES - 1) for i in range(PICTURED_SAMPLES)}
        batches = Batches(samples, self.task.collate, size=1, key=("validation",), shuffle=False)
        indices = range(ranks.own(), count, ranks.count())
        with contextlib.closing(batches.load(indices, workers)) as loader:
            for index, batch in zip(indices, loader, strict=True):
                if batch.values is None:
                    continue
                outputs = self(batch.values)
                measurement = self.task.measure(batch.values, outputs)
                pictures = self.task.pictures(batch.values, outputs) if index in pictured else {}
                scored[index] = measurement, {f"{k}/sample_{index}": x for k, x in pictures.items()}
        return scored
