"""Run a task without gradients, in the run's precision, and score it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_zoo.engine.batches import Batches
from amp_zoo.engine.task import Samples, Task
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
        with torch.no_grad(), self.policy.autocast():
            outputs = (function or self.task)(self.policy.place(batch, self.task.network_inputs))
        return map_tensors(Tensor.cpu, upcast(outputs))

    @torch.no_grad()
    def evaluate(self, samples: Samples, workers: int) -> Evaluation:
        """Score each sample once. No seed enters, so that all runs meet the same samples."""
        count = len(samples)
        if count == 0:
            return Evaluation({}, {})
        pictured = {i * (count - 1) // (PICTURED_SAMPLES - 1) for i in range(PICTURED_SAMPLES)}
        batches = Batches(samples, self.task.collate, size=1, key=("validation",), shuffle=False)
        measurements, pictures = [], {}
        with contextlib.closing(batches.load(range(count), workers)) as loader:
            for index, (batch, _) in enumerate(loader):
                outputs = self(batch)
                measurements.append(self.task.measure(batch, outputs))
                if index in pictured:
                    for name, picture in self.task.pictures(batch, outputs).items():
                        pictures[f"{name}/sample_{index}"] = picture
        metrics = self.task.summarize(measurements)
        return Evaluation({name: float(value) for name, value in metrics.items()}, pictures)
