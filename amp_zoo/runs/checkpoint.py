"""The checkpoint file: tensors and plain values only, so it loads with `weights_only=True`."""

import dataclasses
import shlex
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError, first_few, require_path
from amp_zoo.precision.tensors import map_tensors
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.migrations import migrated
from amp_zoo.runs.state import RunState
from amp_zoo.runs.storage import atomic_write, require_format

CHECKPOINT_FORMAT = 1

# The fields of `RunState` that a checkpoint holds under "state". Every checkpoint has all of them.
_STATE_FIELDS = (
    *("steps", "skipped_steps", "skips_in_a_row", "stage", "ranks", "compiled", "pretrained"),
    *("batches_sha256", "initial_weights_sha256", "config_changes", "repairs", "skipped_files"),
    *("primary_metric", "initial_metrics", "metrics", "metrics_step", "stage_metrics", "best"),
    *("step_seconds", "training_seconds", "data_wait_seconds", "failure"),
    *("activation_bytes", "weight_copy_bytes", "peak_memory_bytes"),
)
# Those under "optional_state". A checkpoint may lack them, and a reader may ignore them.
_OPTIONAL_STATE_FIELDS = (
    *("recompilations", "skipped_cuda_graphs", "set_requires_grad"),
    *("data_listing", "sample_counts", "early_warnings"),
    *("patience", "batches_sha256_at", "ema_total", "metrics_bytes", "tracker_runs"),
)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that resuming needs. Each field is a key of the file, beside `format`."""

    config: dict[str, Any]
    facts: dict[str, Any]
    model: dict[str, Tensor]  # the weights that are scored: with `trainer.ema`, the averages
    optimizers: dict[str, dict[str, Any]]  # by name; see engine/optimizers.py
    scaler: dict[str, Any]
    state: RunState
    # The tensors that the averages replace in `model`, and from which training goes on.
    raw_weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    path: Path | None = None  # the file that it was read from; not stored

    def save(self, path: Path) -> None:
        """Write the file atomically, with all tensors on the CPU so that it opens without a GPU."""
        content = {
            "format": CHECKPOINT_FORMAT,
            **{name: value for name, value in vars(self).items() if name != "path"},
            "state": {name: getattr(self.state, name) for name in _STATE_FIELDS},
            "optional_state": {name: getattr(self.state, name) for name in _OPTIONAL_STATE_FIELDS},
        }
        with atomic_write(path) as file:
            torch.save(map_tensors(Tensor.cpu, content), file)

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
                f"{error} The one before, of step {steps}, is intact. Give it as checkpoint=, or "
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
        content = {"raw_weights": {}, **content, "path": path}
        try:
            fields = {field.name: content[field.name] for field in dataclasses.fields(cls)}
            state = {name: content["state"][name] for name in _STATE_FIELDS}
            optional = content.get("optional_state", {})
            state |= {name: optional[name] for name in _OPTIONAL_STATE_FIELDS if name in optional}
            fields |= {"state": RunState(**state), "config": migrated(content["config"])}
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a complete amp_zoo checkpoint ({error}).") from error


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], context: str) -> None:
    """Load `weights`, or say in one line which tensors do not fit."""
    expected = model.state_dict()
    misfits = [
        name
        for name in {**expected, **weights}
        if name not in expected
        or name not in weights
        or getattr(expected[name], "shape", None) != getattr(weights[name], "shape", None)
    ]
    if misfits:
        raise UserError(f"{context}: the stored weights do not fit ({first_few(misfits, 2)}).")
    model.load_state_dict(weights)
