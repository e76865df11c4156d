"""Run one job of the command line, and turn its outcome into an exit code."""

import inspect
import logging
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job as hydra_run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from amp_zoo.cli.arguments import literal
from amp_zoo.cli.closing import next_steps, print_closing
from amp_zoo.cli.compose import Job, import_name
from amp_zoo.cli.configs import running_hydra
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import OUTPUTS, RunFolder, make_folder, new_folder
from amp_zoo.settings.trees import flatten
from amp_zoo.trainer.trainer import Trainer

if TYPE_CHECKING:
    from amp_zoo.engine.task import Task
    from amp_zoo.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

FAILED, REFUSED, SIGNALLED = 1, 2, 128  # exit codes; the last is added to a signal's number
_LONGEST_WORD = 80  # a swept path must not push a name past the file system's limit


def run_name(config: RunConfig, swept_keys: Sequence[str] = ()) -> str:
    """Name a run like optic_flow-amp-seed0, followed by its mode and whatever a sweep varies."""
    values = flatten(config.to_dict())
    words = [values["task.name"], config.precision.name, f"seed{config.seed}"]
    words += [config.mode] if config.mode != "train" else []
    for key in swept_keys:
        if key not in ("task", "precision", "seed", "mode"):
            value = values.get(key, values.get(f"{key}.name"))
            value = float(f"{value:.6g}") if isinstance(value, float) else value
            words.append(f"{key}={value}"[-_LONGEST_WORD:])
    return re.sub(r"[^\w.=+-]+", "_", "-".join(words))


def run_alone(job: Job) -> int:
    """Run the one job of a command without -m. Print its results, and return its exit code."""
    path = job.folder("hydra.run.dir")
    if path is None and ranks.world_size() == 1:  # else rank 0 chooses, once all have met
        path = new_folder(OUTPUTS, run_name(job.config)).resolve()
    if path and ranks.is_main():
        make_folder(path)
    summary, folder = _as_hydra_job(job, path, lambda: run_job(job, path))
    print_closing(summary, folder, next_steps(summary, folder, job))
    return exit_code(summary)


def _as_hydra_job(job: Job, path: Path | None, work: Callable[[], T]) -> T:
    """Call `work` as `hydra.main` would: with `HydraConfig`, callbacks, `env_set` and `chdir`."""
    config, results, errors = job.composition.config, [], []
    config.hydra.mode = RunMode.RUN
    config.hydra.run.dir = literal(str(path)) if path and ranks.is_main() else "."

    def task_function(_: DictConfig) -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)  # Hydra would print a line of its own before it hands this back
            raise

    callbacks, name = Callbacks(config), job.composition.files.name
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(running_hydra().config_loader, callbacks)
    returned = hydra_run_job(task_function, config, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=config, config_name=name, job_return=returned)
    if errors:
        raise errors[0]
    return results[0]


def run_job(job: Job, path: Path | None) -> tuple[dict[str, Any], RunFolder]:
    """Run a job in `path`, or else in a new folder. Return its summary and its folder."""
    trainer = _JobTrainer(job, path)
    return trainer.fit(resume=job.is_resume), trainer.folder


def exit_code(summary: Mapping[str, Any]) -> int:
    if summary["status"] == "interrupted":
        return SIGNALLED + signal.Signals[summary["signal"]]
    return 0 if summary["status"] == "finished" else FAILED


def build_task(job: Job, checkpoint: "Checkpoint | None") -> "Task":
    """Build a job's task. Outside training, a checkpoint's facts stand in for its data."""
    from amp_zoo.engine.support.seeding import seed_generators

    task_class = import_name(job.task_class)
    seed_generators(job.config.seed, "weights")
    if isinstance(job.task_config, dict):
        return _with_keywords(task_class, job.task_config)
    if job.config.mode != "train" and checkpoint:
        return task_class.restore(job.task_config, checkpoint.facts)
    return task_class(job.task_config)


class _JobTrainer(Trainer):
    """The command line's `Trainer`. It runs any mode, and builds its task from the job's config.

    torch takes seconds to import, so that waits until the config is stored for `resume=`.
    """

    def __init__(self, job: Job, path: Path | None) -> None:
        self._job, self._job_path = job, path
        self._config, self._callbacks, self._steps_back = job.config, [], job.steps_back

    @property
    def folder(self) -> RunFolder:
        return self._folder

    def _choose_path(self) -> Path:
        return self._job_path or new_folder(OUTPUTS, run_name(self._config))

    def _reuse_finished_run(self) -> bool:
        log.info("This run has already finished, and is left as it is.")
        return True

    def _build_task(self, checkpoint: "Checkpoint | None") -> "Task":
        return build_task(self._job, checkpoint)


def _with_keywords(task_class: Any, keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(task_class).bind(**keywords)
    except TypeError as error:
        raise UserError(
            f"The keys under `task` do not fit {task_class.__name__}: {error}."
        ) from None
    return task_class(**keywords)
