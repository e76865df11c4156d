"""`amp_zoo.Task`. A task says what to compute, not in which dtype."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.record import DataRecord
from amp_zoo.distributed.replicas import from_all_ranks
from amp_zoo.engine.support.logged_values import LoggedValues
from amp_zoo.engine.task_types import Infer, Losses, Part, Parts, Predictor, Progress, Samples
from amp_zoo.errors import UserError
from amp_zoo.runs.config import PredictConfig


class Task(nn.Module):
    """What to train: networks, losses, data and optimisers, in one `nn.Module`.

    To train, implement `train_data`, `optimizers` and `losses`. To be scored, add
    `validation_data`, `forward` and `measure`. Write no autocast block and no GradScaler: the
    engine adds them. Keep any state that `losses` changes in buffers, which the engine restores if
    the step is skipped.

    Attributes:
        primary_metric: The metric that chooses `best.pt`, and on which precisions are compared.
        higher_is_better: Its direction.
        keep_fp32: Names or globs of the modules that run in fp32 under AMP.
        network_inputs: The batch's keys that `precision=half` casts. None is all.
        compiled_modules, compiled_methods: What `trainer.compile` compiles, by name. With neither,
            that is each child module. With methods, `losses` is also called once beforehand with
            the stage's last `progress`, so it must change nothing but buffers and train mode.
        static_shapes: Whether all training batches have the same shapes. cuDNN then autotunes, and
            CUDA graphs can be used.
        measures_on_device: Whether `measure` gets its arguments on the device, and not on the CPU.
        module_aliases: Other names for modules in `trainer.freeze` and `activation_checkpointing`,
            as in `{"model.encoder": ["model.stem", "model.blocks"]}`. A real name comes first.
        predicts_untrained: Whether `mode=predict` makes sense without a checkpoint, from the
            weights of `load_pretrained`.

    Example:
        class Regression(amp_zoo.Task):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(1, 1)

            def train_data(self, stage):
                return torch.randn(256, 1)

            def optimizers(self, stage):
                return torch.optim.SGD(self.parameters(), lr=0.1)

            def losses(self, batch, progress):
                return (self.net(batch) - 2 * batch).square().mean()
    """

    Part = Part
    from_all_ranks = staticmethod(from_all_ranks)

    primary_metric: str | None = None
    higher_is_better: bool = False
    keep_fp32: Sequence[str] = ()
    network_inputs: Sequence[str] | None = None
    compiled_modules: Sequence[str] = ()
    compiled_methods: Sequence[str] = ()
    static_shapes: bool = False
    measures_on_device: bool = False
    module_aliases: Mapping[str, Sequence[str]] = MappingProxyType({})
    predicts_untrained: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would register the submodule, and `self.name` would still be ours.
        if name in vars(Task) and isinstance(value, nn.Module | Tensor):
            raise UserError(f"amp_zoo.Task has a '{name}'. Rename your {type(value).__name__}.")
        super().__setattr__(name, value)

    # Training

    def stages(self) -> Mapping[str, float]:
        """Return the stages in order, each with a weight by which they divide `trainer.steps`.

        A stage with a weight of 0 takes no steps: it is only begun, and scored.
        """
        return {"train": 1.0}

    def begin_stage(self, stage: str, infer: Infer) -> None:
        """Prepare a stage: copy a teacher, say, or freeze layers.

        It is called once, before the stage's `train_data` and `optimizers`, and not again when a
        run resumes. Resuming restores what it did to the `state_dict` and to `requires_grad`, and
        nothing else. So build optimisers and schedulers in `optimizers`.
        """

    def train_data(self, stage: str) -> Samples:
        """Return the stage's data set, and not a DataLoader. The engine shuffles and batches it."""
        raise NotImplementedError

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Combine samples into a batch, as a DataLoader's `collate_fn` does."""
        return default_collate(samples)

    def after_transfer(self, batch: Any) -> Any:
        """Finish a batch on the device: turn uint8 into floats, say, or augment it.

        Every batch passes here before `losses`, `forward` or `measure` sees it. Autocast and grad
        are off. A step may be repeated, so return a new batch, and leave the given one as it is.
        """
        return batch

    def optimizers(self, stage: str) -> Mapping[str, Optimizer] | Optimizer:
        """Return the stage's optimiser, or several by name. They all step, or none does.

        To use a torch scheduler, make it an attribute here, and step it in `after_step`. It is then
        saved and resumed with the run.
        """
        raise NotImplementedError

    def learning_rate_factor(self, progress: Progress) -> float:
        """Return the factor by which all learning rates are multiplied in this step.

        `progress` counts skipped steps too, so every precision has the same rate at each step.
        """
        return 1.0

    def losses(self, batch: Any, progress: Progress) -> Losses | Tensor | Parts:
        """Compute one micro-batch's loss: a scalar, or a dict of weighted terms to be summed.

        It runs under autocast. For several backward passes, yield a `Part` for each.
        """
        raise NotImplementedError

    def after_step(self, progress: Progress) -> None:
        """Update an EMA, a scheduler or the like. It is not called after a skipped step.

        Autocast and grad are off. Under torchrun, all ranks then get rank 0's buffers. To let each
        rank's batch count, combine `self.from_all_ranks(tensor)` here.
        """

    def log(self, name: str, value: Tensor | float) -> None:
        """Log a number or scalar tensor of your own, from `losses` or `after_step`.

        Its mean over the step's calls and the ranks goes to every logger as `task/<name>`, once
        in `trainer.log_every` steps. Outside a training step, nothing is logged.
        """
        # A compiled graph ends here. Traced, the running sums would compile it again and again.
        add = torch.compiler.disable(_add_logged) if torch.compiler.is_compiling() else _add_logged
        add(self, name, value)

    # Evaluation and prediction

    def validation_data(self) -> Samples:
        """Return the samples to score. They come in batches of one, so they may differ in size."""
        return ()

    def measure(self, batch: Any, outputs: Any) -> Any:
        """Score one sample, usually as a dict of numbers. `outputs` is `forward(batch)`, in fp32.

        Both are on the CPU, unless `measures_on_device` is set. Then return tensors, which the
        engine fetches after the last sample, and not numbers, for which the host would wait.
        """
        raise NotImplementedError

    def summarize(self, measurements: Sequence[Any]) -> dict[str, float]:
        """Reduce what `measure` returned to metrics. By default, the mean of each named number."""
        columns = defaultdict(list)
        for measurement in measurements:
            is_named = hasattr(measurement, "items")
            named = measurement if is_named else {self.primary_metric or "score": measurement}
            for name, value in named.items():
                columns[name].append(float(value))
        return {name: statistics.mean(values) for name, values in columns.items()}

    def pictures(self, batch: Any, outputs: Any) -> Mapping[str, Tensor]:
        """Return named images of one sample for TensorBoard: (3, H, W), uint8 or in [0, 1]."""
        return {}

    def predict(self, source: Path, folder: Path, infer: Infer) -> int:
        """Write predictions for the file or folder `source` into `folder`. Return their number."""
        raise UserError(f"{type(self).__name__} does not implement predict().")

    def predictor(self) -> Predictor | None:
        """Say how images become a result, for `amp_zoo.load(...).predict`, ONNX and pt2.

        With None those are refused. `amp_zoo.Predictor` has an example.
        """
        return None

    def exported(self) -> nn.Module:
        """Return the network whose `state_dict` `mode=export` writes, for use without amp_zoo."""
        return self

    # Starting and restoring

    def load_pretrained(self) -> Mapping[str, str]:
        """Load starting weights, and return for each network where they really came from.

        It is not called when the weights come from a checkpoint.
        """
        return {}

    def facts(self) -> dict[str, Any]:
        """Return JSON values learned from the data, such as class names. Checkpoints keep them."""
        return {}

    @classmethod
    def restore(cls, config: Any, facts: Mapping[str, Any]) -> Self:
        """Build the task to receive a checkpoint's weights, from its `facts` and not its data."""
        return cls(config)

    def restore_facts(self, facts: Mapping[str, Any]) -> None:
        """Take the `facts` of the checkpoint that training goes on from, before its weights load.

        The data may have changed since. Map its classes to the checkpoint's here, or refuse it.
        """

    # For the built-in tasks' readers. These are not public.

    @property
    def data_record(self) -> DataRecord:
        """The files on each side of the split, with those of the run's checkpoint."""
        return records_of(self).data

    @property
    def broken_file_log(self) -> BrokenFiles:
        """The unreadable files left out so far, under the run's rule."""
        return records_of(self).broken_files


@dataclasses.dataclass
class Records:
    """What the engine keeps with a task during a run."""

    broken_files: BrokenFiles = dataclasses.field(default_factory=BrokenFiles)
    data: DataRecord = dataclasses.field(default_factory=DataRecord)  # the files of each split
    logged: LoggedValues = dataclasses.field(default_factory=LoggedValues)  # in this step
    predict: PredictConfig = dataclasses.field(default_factory=PredictConfig)  # the run's keys
    is_untrained: bool = False  # it predicts with no checkpoint


def records_of(task: Task) -> Records:
    """Return the task's records, which it holds under a name that no user's attribute has."""
    if "_amp_zoo_records" not in vars(task):
        vars(task)["_amp_zoo_records"] = Records()
    return vars(task)["_amp_zoo_records"]


def _add_logged(task: Task, name: str, value: Tensor | float) -> None:
    records_of(task).logged.add(name, value)
