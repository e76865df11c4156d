"""A run's folder: the names of its files, its config and summary, and its lock."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError, first_few
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.logs import logging_to
from amp_zoo.runs.migrations import migrated
from amp_zoo.runs.results import Results
from amp_zoo.runs.storage import DiskFull, atomic_write, duplicate, require_format, write_error
from amp_zoo.settings.trees import changed_keys

CONFIG_FORMAT = 1
SUMMARY_FORMAT = 1
DIAGNOSIS_FORMAT = 1
OUTPUTS = Path("outputs")
_EVENT_FILES = "events.out.tfevents.*"


class RunFolder:
    """The files of one run. Constructing it reads and writes nothing."""

    def __init__(self, path: Path, steps_back: bool = False) -> None:
        self.path = path
        self.steps_back = steps_back  # the run goes on from the previous checkpoint
        self.config_file = path / "config.yaml"
        self.summary_file = path / "summary.json"
        self.log_file = path / "run.log"
        self.metrics_file = path / "metrics.jsonl"
        self.last_checkpoint = path / "checkpoints" / "last.pt"
        self.previous_checkpoint = path / "checkpoints" / "previous.pt"
        self.best_checkpoint = path / "checkpoints" / "best.pt"
        self.predictions = path / "predictions"
        self.diagnosis_file = path / "diagnosis.json"
        self.modules_file = path / "modules.txt"
        self.weights_file = path / "weights.pth"
        self.names_file = path / "names.json"
        self._lock_file = path / ".lock"

    def stage_checkpoint(self, stage: str) -> Path:
        return self.last_checkpoint.with_stem(f"after-{stage}")

    def export_file(self, format: str) -> Path:
        return self.weights_file if format == "state_dict" else self.path / f"model.{format}"

    def start_time(self) -> float:
        """Return when training first began, by the name of TensorBoard's file, or else 0."""
        stamps = (file.name.split(".")[3] for file in self.path.glob(_EVENT_FILES))
        return min((int(stamp) for stamp in stamps if stamp.isdecimal()), default=0)

    def keep_last_as_previous(self) -> None:
        if self.last_checkpoint.exists():
            duplicate(self.last_checkpoint, self.previous_checkpoint)

    def step_back(self) -> None:
        """Make the previous checkpoint the last. The one that it replaces is kept."""
        if self.last_checkpoint.exists():
            stems = (f"set-aside-{n}" for n in itertools.count(1))
            duplicate(self.last_checkpoint, self._free_checkpoint(stems))
        duplicate(self.previous_checkpoint, self.last_checkpoint)

    def set_best_aside(self, steps: int) -> None:
        """Rename the best checkpoint, as its score is of other data than those to come."""
        if self.best_checkpoint.exists():
            stem = f"best-before-step-{steps}"
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            self.best_checkpoint.replace(self._free_checkpoint(stems))

    def _free_checkpoint(self, stems: Iterator[str]) -> Path:
        return next(x for x in map(self.last_checkpoint.with_stem, stems) if not x.exists())

    def results(self, config: RunConfig) -> Results:
        """Return the files that the config's mode writes, apart from those of every run."""
        paths = {
            "predict": [self.predictions],
            "diagnose": [self.diagnosis_file, self.modules_file],
            "export": [self.export_file(config.export.format), self.names_file],
        }
        return Results(self.path, paths.get(config.mode, []))

    def read_config(self) -> dict[str, Any]:
        try:
            content = yaml.safe_load(self.config_file.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.") from None
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {self.config_file}: {error}") from error
        content = require_format(content, CONFIG_FORMAT, self.config_file, "run config")
        return migrated({key: value for key, value in content.items() if key != "format"})

    def write_config(self, config: RunConfig) -> None:
        content = {"format": CONFIG_FORMAT, **config.to_dict()}
        with atomic_write(self.config_file) as file:
            yaml.safe_dump(content, file, encoding="utf-8", sort_keys=False, allow_unicode=True)

    def read_summary(self) -> dict[str, Any] | None:
        """Return the summary, or None if the run is still going or was killed."""
        try:
            content = json.loads(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.summary_file}: {error}") from error
        return require_format(content, SUMMARY_FORMAT, self.summary_file, "summary")

    def write_summary(self, fields: dict[str, Any]) -> dict[str, Any]:
        return _write_json(self.summary_file, {"format": SUMMARY_FORMAT, **fields})

    def write_diagnosis(self, fields: dict[str, Any], table: str) -> None:
        _write_json(self.diagnosis_file, {"format": DIAGNOSIS_FORMAT, **fields})
        with atomic_write(self.modules_file) as file:
            file.write(f"{table}\n".encode())

    def holds(self, config: RunConfig) -> bool:
        """Return whether the folder's run has this config."""
        return not changed_keys(self.read_config(), config.to_dict())

    def finished_summary(self, config: RunConfig) -> dict[str, Any] | None:
        """Return the summary, if the folder holds a finished training run of this very config."""
        if config.mode != "train" or self.steps_back or not self.holds(config):
            return None
        summary = self.read_summary()
        return summary if summary and summary["status"] == "finished" else None

    @contextlib.contextmanager
    def opened(self, config: RunConfig, may_change_config: bool = False) -> Iterator[None]:
        """Lock the folder for a run of `config`, and copy the log into it."""
        with self._locked():
            if self._never_started():
                _remove(self.summary_file, self.config_file, self.log_file)
            is_new = not self.config_file.exists()
            earlier_events = set(self.path.glob(_EVENT_FILES))
            results = self.results(config)
            if is_new:
                self._refuse_foreign_files()
            elif not may_change_config:
                self._refuse_another_config(config)
            results.refuse_foreign_files()
            if is_new:
                self.write_config(config)
            try:
                with logging_to(self.log_file), results.noted_as_written():
                    yield
            except UserError:
                has_results = self.summary_file.exists() or self.last_checkpoint.exists()
                if is_new and not has_results and not results.files():
                    self._remove_refused_run(earlier_events)
                raise

    def record_failure_to_start(self, config: RunConfig, message: str) -> None:
        """Write a `failed` summary for a sweep's job that never began, so that it is counted.

        A folder that holds another run, or results, is left as it is.
        """
        with contextlib.suppress(UserError, DiskFull), self.opened(config):
            if not self.last_checkpoint.exists() and not self.summary_file.exists():
                names = {"task": config.task["name"], "precision": config.precision.name}
                outcome = {"status": "failed", "failure": {"step": None, "message": message}}
                self.write_summary({**names, "seed": config.seed, "mode": config.mode, **outcome})

    def _never_started(self) -> bool:
        if self.last_checkpoint.exists() or not self.config_file.exists():
            return False
        failure = (self.read_summary() or {}).get("failure")
        return failure is not None and failure["step"] is None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        make_folder(self.path)
        try:
            lock = filelock.FileLock(self._lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is running in {self.path}.") from None
        except OSError as error:
            raise write_error(f"write to {self.path}", error) from error
        with lock:
            yield

    def _refuse_foreign_files(self) -> None:
        for path in (
            self.summary_file,
            self.log_file,
            self.metrics_file,
            self.last_checkpoint,
            self.previous_checkpoint,
            self.best_checkpoint,
            self.weights_file,
            *self.last_checkpoint.parent.glob(self.stage_checkpoint("*").name),
            *self.path.glob("rank[0-9]*.log"),
        ):
            if path.exists() or path.is_symlink():
                raise UserError(f"A new run would overwrite {path}. Choose another output_dir.")

    def _refuse_another_config(self, config: RunConfig) -> None:
        if changes := changed_keys(self.read_config(), config.to_dict()):
            listed = [f"{key} is {old} there, not {new}" for key, (old, new) in changes.items()]
            raise UserError(
                f"{self.path} holds a run with another config: {first_few(listed, 3)}. "
                "Choose another output_dir, or use resume= to go on with changed keys."
            )

    def _remove_refused_run(self, earlier_events: set[Path]) -> None:
        """Remove the files of a run that was refused, so that the corrected command can run."""
        _remove(self.config_file, self.log_file, self.best_checkpoint)
        with contextlib.suppress(PermissionError):  # Windows removes no open file
            _remove(self._lock_file)
        _remove(self.metrics_file, *set(self.path.glob(_EVENT_FILES)) - earlier_events)
        for folder in (self.best_checkpoint.parent, self.path):
            with contextlib.suppress(OSError):  # it holds something else
                folder.rmdir()


@contextlib.contextmanager
def opened_for_all_ranks(
    choose: Callable[[], Path], config: RunConfig, may_change_config: bool, steps_back: bool = False
) -> Iterator[tuple[RunFolder, dict[str, Any] | None]]:
    """Open the folder that `choose` names on rank 0. Yield it, and its summary if it is done."""
    with ranks.process_group(config.device), contextlib.ExitStack() as stack:

        def open_folder() -> tuple[RunFolder, dict[str, Any] | None]:
            folder = RunFolder(choose(), steps_back)
            stack.enter_context(folder.opened(config, may_change_config))
            finished = folder.finished_summary(config)
            goes_on = finished and may_change_config and finished.get("stopped_early")
            return folder, None if goes_on else finished

        folder, finished = ranks.on_main(open_folder)
        if not all(ranks.gather(folder.config_file.exists)):
            raise UserError(f"Not all ranks see {folder.path}. Use a shared file system.")
        if not ranks.is_main():
            stack.enter_context(logging_to(folder.path / ranks.log_name(), only_failures=True))
        yield folder, finished


def _remove(*files: Path) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(f"create the folder {path}", error) from error


def new_folder(parent: Path, name: str) -> Path:
    """Create `parent/name`, or the first of `name-2`, `name-3`, ... that is free."""
    make_folder(parent)
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise write_error(f"create {path}", error, "Set output_dir.") from error
    return path


def _write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    content = _without_nan(content)
    if ranks.is_main():
        with atomic_write(path) as file:
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")
    return content


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
