"""Run a task without gradients, in the run's precision, and score it."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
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
from amp_zoo.precision.torch_private import uncompiled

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
    workers: int = 0
    seed: int = 0

    def __call__(self, batch: Any, function: Callable[[Any], Any] | None = None, /) -> Any:
        return _to_cpu(self._apply(self._on_device(batch), function))

    def over(
        self,
        samples: Samples,
        function: Callable[[Any], Any],
        batch_size: int = 1,
        shuffle: bool = False,
    ) -> Iterator[Any]:
        key = (self.seed, "pass")
        batches = Batches(samples, self.task.collate, batch_size, key, shuffle, one_epoch=True)
        numbers = range(math.ceil(len(samples) / batch_size))
        with contextlib.closing(batches.load(numbers, self.workers, self._pins)) as loader:
            for batch in loader:
                if batch.values is not None:
                    yield self._apply(self._on_device(batch.values), function)

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> Evaluation:
        """Score each sample once. No seed enters, so that all runs meet the same samples."""
        if len(samples) == 0:
            return Evaluation({}, {})
        shares = ranks.gather(lambda: self._score_own_share(samples))
        scored = [row for _, row in sorted(collections.ChainMap(*shares).items())]
        if not scored:
            raise UserError(f"No validation sample can be read. {broken_files.reasons()[-1]}")
        metrics = self.task.summarize([measurement for measurement, _ in scored])
        pictures = {name: picture for _, own in scored for name, picture in own.items()}
        return Evaluation({name: float(value) for name, value in metrics.items()}, pictures)

    def _score_own_share(self, samples: Samples) -> dict[int, tuple[Any, dict[str, Tensor]]]:
        """By index, a measurement and any pictures."""
        task, count, scored = self.task, len(samples), {}
        pictured = {i * (count - 1) // (PICTURED_SAMPLES - 1) for i in range(PICTURED_SAMPLES)}
        batches = Batches(samples, task.collate, 1, ("validation",), shuffle=False, one_epoch=True)
        indices = range(ranks.own(), count, ranks.count())
        with contextlib.closing(batches.load(indices, self.workers, self._pins)) as loader:
            for index, loaded in zip(indices, loader, strict=True):
                if loaded.values is None:
                    continue
                batch = self._on_device(loaded.values)
                outputs = self._apply(batch)
                if not task.measures_on_device:
                    batch, outputs = _to_cpu((batch, outputs))
                measurement = task.measure(batch, outputs)
                pictures = task.pictures(*_to_cpu((batch, outputs))) if index in pictured else {}
                scored[index] = measurement, {f"{k}/sample_{index}": x for k, x in pictures.items()}
        return _to_cpu(scored)

    @property
    def _pins(self) -> bool:
        return self.policy.device.type == "cuda"

    @torch.no_grad()
    def _on_device(self, batch: Any) -> Any:
        return self.task.after_transfer(self.policy.to_device(batch))

    def _apply(self, batch: Any, function: Callable[[Any], Any] | None = None) -> Any:
        self.check_for_stop()
        if self.task.training:
            self.task.eval()
        batch = self.policy.cast_inputs(batch, self.task.network_inputs)
        # Samples differ in size, and each size would be compiled anew.
        with torch.no_grad(), self.policy.autocast(), uncompiled():
            return upcast((function or self.task)(batch))


def _to_cpu(value: Any) -> Any:
    return map_tensors(Tensor.cpu, value)
