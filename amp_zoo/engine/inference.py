"""Run a task without gradients, in the run's precision, and score it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.task import Task, records_of
from amp_zoo.engine.task_types import Samples
from amp_zoo.errors import UserError
from amp_zoo.precision.policy import Policy
from amp_zoo.precision.tensors import map_tensors, upcast
from amp_zoo.precision.torch_private import uncompiled
from amp_zoo.runs.progress import ProgressBar

SHOWN_SAMPLES = 4  # in TensorBoard


def shown_indices(count: int) -> set[int]:
    """Return which of `count` validation samples are handed to `Task.pictures`."""
    return {i * (count - 1) // (SHOWN_SAMPLES - 1) for i in range(SHOWN_SAMPLES)}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of scoring the validation data: metrics by name, and (3, H, W) images by tag."""

    metrics: dict[str, float]
    images: dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Inference:
    """Runs and scores a task. Tasks get it as their `infer` argument; `Infer` documents that."""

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
        batches = self._one_epoch(samples, batch_size, (self.seed, "pass"), shuffle)
        numbers = range(math.ceil(len(samples) / batch_size))
        with contextlib.closing(batches.load(numbers, self.workers, self.pins_memory)) as loader:
            for batch in loader:
                if batch.values is not None:
                    yield self._apply(self._on_device(batch.values), function)

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> Evaluation:
        """Score each sample once. The run's seed is not used, so all runs see the same samples."""
        if len(samples) == 0:
            return Evaluation({}, {})
        by_index, broken_files = {}, records_of(self.task).broken_files
        for scored, left_out in ranks.gather(
            lambda: (self._score_on_this_rank(samples), broken_files.take_unshared())
        ):
            by_index.update(scored)
            broken_files.record(left_out)
        if not by_index:
            raise UserError(f"No validation sample can be read. {broken_files.reasons[-1]}")
        rows = [by_index[index] for index in sorted(by_index)]
        metrics = self.task.summarize([measurement for measurement, _ in rows])
        images = {tag: image for _, some in rows for tag, image in some.items()}
        return Evaluation({name: float(value) for name, value in metrics.items()}, images)

    def _score_on_this_rank(self, samples: Samples) -> dict[int, tuple[Any, dict[str, Tensor]]]:
        """Return the measurement, and any images, of each of this rank's samples, by index."""
        task, count, scored = self.task, len(samples), {}
        shown = shown_indices(count)
        batches = self._one_epoch(samples, 1, ("validation",), shuffle=False)
        indices = range(ranks.rank(), count, ranks.world_size())
        with (
            ProgressBar("scoring", count) as bar,
            contextlib.closing(batches.load(indices, self.workers, self.pins_memory)) as loader,
        ):
            for index, loaded in zip(indices, loader, strict=True):
                bar.update(index)
                if loaded.values is None:
                    continue
                batch = self._on_device(loaded.values)
                outputs = self._apply(batch)
                if not task.measures_on_device:
                    batch, outputs = _to_cpu((batch, outputs))
                measurement = task.measure(batch, outputs)
                images = task.pictures(*_to_cpu((batch, outputs))) if index in shown else {}
                scored[index] = measurement, {f"{k}/sample_{index}": x for k, x in images.items()}
        return _to_cpu(scored)

    def _one_epoch(
        self, samples: Samples, size: int, key: tuple[object, ...], shuffle: bool
    ) -> Batches:
        task = self.task
        return Batches(
            samples,
            task.collate,
            size,
            key,
            shuffle,
            one_epoch=True,
            broken_files=records_of(task).broken_files,
        )

    @property
    def pins_memory(self) -> bool:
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
