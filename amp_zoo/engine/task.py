"""What a task tells the engine. It says what to compute, and never in which precision."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from amp_zoo.engine.replicas import from_all_ranks
from amp_zoo.errors import UserError

Losses = Mapping[str, Tensor]


class Infer(Protocol):
    def __call__(self, batch: Any, function: Callable[[Any], Any] | None = None, /) -> Any:
        """Apply the task's `forward`, or `function`, in the run's precision and without gradients.

        The batch is on the CPU. So is the result, in fp32.
        """

    def over(
        self,
        samples: "Samples",
        function: Callable[[Any], Any],
        batch_size: int = 1,
        shuffle: bool = False,
    ) -> Iterator[Any]:
        """Apply `function` likewise to each batch of `samples`, while workers load the next.

        The results are in fp32 and stay on the device, so the host need not wait for any.
        """


class Samples(Protocol):
    """A map-style data set. The engine seeds torch, NumPy and `random` before each sample.

    If it has `groups`, an integer for each sample, training batches are drawn within a group.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Part:
    """Losses that are back-propagated, and their graph freed, before the next part is computed.

    Gradients go to `parameters` alone, or with None to all that the losses depend on.
    """

    losses: Losses
    parameters: Iterable[nn.Parameter] | None = None


Parts = Iterator[Part]


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a step stands. Steps count from 0, and skipped ones count too."""

    step: int
    stage: str
    stage_step: int
    stage_steps: int

    @property
    def fraction(self) -> float:
        """The share of this stage that is done."""
        return self.stage_step / self.stage_steps


class Task(nn.Module):
    """Owns its networks, losses and state, so that one `state_dict` and one name space cover all.

    To train, implement `train_data`, `optimizers` and `losses`. To be scored, add
    `validation_data`, `forward` and `measure`. State that `losses` changes belongs in buffers,
    which the engine puts back if the step is skipped.
    """

    Part = Part
    from_all_ranks = staticmethod(from_all_ranks)

    primary_metric: str | None = None
    higher_is_better: bool = False
    keep_fp32: Sequence[str] = ()  # module names or globs
    network_inputs: Sequence[str] | None = None  # the batch's keys that `half` casts; None is all
    # What `trainer.compile` compiles. With neither, that is `losses`, or if it yields parts, each
    # child module.
    compiled_modules: Sequence[str] = ()
    compiled_methods: Sequence[str] = ()
    static_shapes: bool = False  # all training batches have the same shapes
    measures_on_device: bool = False  # `measure` gets its arguments on the device, not on the CPU

    # Training

    def stages(self) -> Mapping[str, float]:
        """The stages in order, each with its share of `trainer.steps`.

        A stage with a share of 0 takes no steps: it is only begun, and scored.
        """
        return {"train": 1.0}

    def begin_stage(self, stage: str, infer: Infer) -> None:
        """Change state once, before a stage's first step. It is not repeated on resume."""

    def train_data(self, stage: str) -> Samples:
        raise NotImplementedError

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return default_collate(samples)

    def after_transfer(self, batch: Any) -> Any:
        """Finish a batch on the device: turn uint8 into floats, say, or augment it.

        Every batch passes here before `losses`, `forward` or `measure` sees it. Autocast and grad
        are off. A step may be repeated, so return a new batch, and leave the given one as it is.
        """
        return batch

    def optimizers(self, stage: str) -> Mapping[str, Optimizer]:
        """New optimisers by name. All of them step, or none."""
        raise NotImplementedError

    def learning_rate_factor(self, progress: Progress) -> float:
        return 1.0

    def losses(self, batch: Any, progress: Progress) -> Losses | Parts:
        """Named, weighted scalar losses for one micro-batch, or a generator of parts."""
        raise NotImplementedError

    def after_step(self, progress: Progress) -> None:
        """Update what follows only an applied step, such as an EMA. Autocast and grad are off.

        Under torchrun, all ranks then get the first one's buffers. To let each rank's batch count,
        combine `self.from_all_ranks(tensor)` here.
        """

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        """Samples to score, one at a time, so they may differ in size."""
        return ()

    def measure(self, batch: Any, outputs: Any) -> Any:
        """Score one sample. `outputs` is `forward(batch)`, in fp32; autocast is off.

        Both are on the CPU, unless `measures_on_device` is set. Then return tensors, which the
        engine fetches after the last sample, and not numbers, for which the host would wait.
        """
        raise NotImplementedError

    def summarize(self, measurements: Sequence[Any]) -> dict[str, float]:
        """Reduce what `measure` returned to metrics. By default, the mean of each named number."""
        columns = defaultdict(list)
        for measurement in measurements:
            for name, value in measurement.items():
                columns[name].append(float(value))
        return {name: statistics.mean(values) for name, values in columns.items()}

    def pictures(self, batch: Any, outputs: Any) -> Mapping[str, Tensor]:
        """Named (3, H, W) pictures of one sample, uint8 or in [0, 1]."""
        return {}

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        """Write predictions for the file or folder `source` into `folder`, and count them."""
        raise UserError(f"{type(self).__name__} does not implement predict().")

    def exported(self) -> nn.Module:
        """The network whose `state_dict` `mode=export` writes, for use without amp_zoo."""
        return self

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        """Load starting weights, and say for each network what was really loaded.

        It is not called when the weights come from a checkpoint.
        """
        return {}

    def facts(self) -> dict[str, Any]:
        """JSON values learned from the data, such as class names. Checkpoints keep them."""
        return {}

    @classmethod
    def restore(cls, config: Any, facts: Mapping[str, Any]) -> Self:
        """Build the task to receive a checkpoint's weights, without opening its data."""
        return cls(config)
