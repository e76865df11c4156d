"""The checkpoint file: tensors and plain values only, so it loads with `weights_only=True`."""

import dataclasses
import shlex
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from amp_zoo.engine.run_folder import RunFolder
from amp_zoo.engine.storage import atomic_write, require_format
from amp_zoo.errors import UserError, first_few, require_path
from amp_zoo.precision.tensors import map_tensors

CHECKPOINT_FORMAT = 1


@dataclasses.dataclass
class RunState:
    """All that the loop must remember besides tensors."""

    steps: int = 0  # attempted, so also the number of the next
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    stage: str | None = None  # the last one begun
    ranks: int = 1
    compiled: list[str] = dataclasses.field(default_factory=list)
    recompilations: int = 0
    batches_sha256: str = ""
    initial_weights_sha256: str = ""
    pretrained: dict[str, str] = dataclasses.field(default_factory=dict)
    primary_metric: str | None = None
    initial_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics_step: int | None = None
    stage_metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    best: dict[str, float] | None = None  # step and value
    step_seconds: float | None = None
    training_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    activation_bytes: int | None = None
    weight_copy_bytes: int | None = None
    peak_memory_bytes: int | None = None
    config_changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    repairs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    skipped_files: list[str] = dataclasses.field(default_factory=list)  # each with its reason
    failure: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    facts: dict[str, Any]
    model: dict[str, Tensor]
    optimizers: dict[str, dict[str, Any]]  # name -> kind and state
    scaler: dict[str, Any]
    state: RunState

    def save(self, path: Path) -> None:
        content = {"format": CHECKPOINT_FORMAT, **vars(self), "state": vars(self.state)}
        with atomic_write(path) as file:
            torch.save(map_tensors(Tensor.cpu, content), file)  # so that it opens without a GPU

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint file, or the last checkpoint of a run folder."""
        if not require_path(path, "checkpoint").is_dir():
            return cls._read(path)
        folder = RunFolder(path)
        try:
            if not folder.last_checkpoint.exists():
                raise UserError(f"{path} holds no checkpoints/last.pt.")
            return cls._read(folder.last_checkpoint)
        except UserError as error:
            try:
                steps = cls._read(folder.previous_checkpoint).state.steps
            except UserError:
                raise error from None
            raise UserError(
                f"{error} The one before, of step {steps}, is whole. Give it as checkpoint=, or "
                "go on with "
                f"resume={shlex.quote(str(folder.previous_checkpoint))}"
            ) from error

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                if archive.testzip():
                    raise zipfile.BadZipFile
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive can raise nearly anything
            raise UserError(
                f"{path} is damaged, or no amp_zoo checkpoint ({type(error).__name__})."
            ) from error
        content = require_format(content, CHECKPOINT_FORMAT, path, "checkpoint")
        try:
            fields = {field.name: content[field.name] for field in dataclasses.fields(cls)}
            fields["state"] = RunState(**fields["state"])
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a whole amp_zoo checkpoint ({error}).") from error


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], context: str) -> None:
    """Load `weights`, or say in one line which tensors do not fit."""
    own = model.state_dict()
    misfits = [
        name
        for name in {**own, **weights}
        if name not in own
        or name not in weights
        or getattr(own[name], "shape", None) != getattr(weights[name], "shape", None)
    ]
    if misfits:
        raise UserError(f"{context}: the stored weights do not fit ({first_few(misfits, 2)}).")
    model.load_state_dict(weights)
