"""Find run folders, and read what a comparison needs from each."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from amp_zoo.compare.events import Events, read_events
from amp_zoo.errors import UserError, require_path
from amp_zoo.runs.config import PrecisionConfig, TrainerConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.scores import ends_with_best, score_of
from amp_zoo.settings.trees import flatten

# A stored config lacks the keys that were added after it was written.
_DEFAULTS = flatten(
    {
        "precision": PrecisionConfig().model_dump(mode="json"),
        "trainer": TrainerConfig().model_dump(mode="json"),
    }
)


class Summary(BaseModel):
    """The fields of `summary.json` that a comparison reads. A refused run has only the first."""

    task: str
    precision: str
    seed: int
    status: str
    mode: str = "train"
    backend: str | None = None
    failure: dict[str, Any] | None = None
    steps: int = 0
    skipped_steps: int = 0
    primary_metric: str | None = None
    higher_is_better: bool = False
    initial_metrics: dict[str, float | None] = Field(default_factory=dict)
    metrics: dict[str, float | None] = Field(default_factory=dict)
    best: dict[str, float] | None = None
    step_seconds: float | None = None
    activation_bytes: int | None = None
    peak_memory_bytes: int | None = None
    batches_sha256: str = ""
    batches_sha256_at: dict[str, str] = Field(default_factory=dict)
    initial_weights_sha256: str = ""
    config_changes: list[dict[str, Any]] = Field(default_factory=list)
    pretrained: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    versions: dict[str, Any] = Field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    config: dict[str, Any]  # by dotted key
    summary: Summary

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        config, content = _DEFAULTS | flatten(folder.read_config()), folder.read_summary()
        if content is None:  # killed, or still going
            names = {"task": "task.name", "precision": "precision.name", "seed": "seed"}
            content = {field: config.get(key) for field, key in names.items()}
            content |= {"status": "unfinished", "mode": config.get("mode")}
        try:
            return cls(path, config, Summary.model_validate(content))
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise UserError(f"{folder.summary_file}: {field}: {problem['msg']}.") from None

    @property
    def name(self) -> str:
        return self.path.name

    @functools.cached_property
    def events(self) -> Events:
        return read_events(self.path)

    @property
    def score(self) -> float | None:
        """The primary metric of the run's result, if it is finite."""
        value = score_of(vars(self.summary), self.config["trainer.patience"])
        return value if value is not None and math.isfinite(value) else None

    @property
    def result(self) -> Path:
        """What to give as `checkpoint=` for the weights that `score` is of."""
        is_best = ends_with_best(vars(self.summary), self.config["trainer.patience"])
        return RunFolder(self.path).best_checkpoint if is_best else self.path

    @property
    def failure(self) -> str | None:
        summary = self.summary
        if summary.status == "failed":
            return str((summary.failure or {}).get("message", "No cause is recorded."))
        if summary.status == "finished" and summary.primary_metric in summary.metrics:
            return f"Its {summary.primary_metric} is not finite." if self.score is None else None
        return None


def find_run_folders(folders: Sequence[Path]) -> list[Path]:
    """Return all runs in `folders`, each of which is a run or holds runs at any depth."""
    found: dict[Path, None] = {}
    for folder in folders:
        runs = list(_runs_below(require_path(folder, "FOLDER")))
        if not runs:
            raise UserError(f"{folder} holds no run: no folder with config.yaml and run.log.")
        found |= dict.fromkeys(runs)
    return list(found)


def _runs_below(path: Path) -> Iterator[Path]:
    if _is_run(path):
        yield path.resolve()
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            # A link may lead to a run, but is not searched: it could lead in a circle.
            if not child.name.startswith(".") and (not child.is_symlink() or _is_run(child)):
                yield from _runs_below(child)


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.config_file.exists() and (
        folder.log_file.exists() or folder.summary_file.exists()
    )
