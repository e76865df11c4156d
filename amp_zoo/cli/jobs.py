"""Run one job of the command line, and turn its outcome into an exit code."""

import inspect
import logging
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp_zoo.cli.closing import print_closing
from amp_zoo.cli.compose import Job, import_name
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import OUTPUTS, RunFolder, new_folder
from amp_zoo.settings import flatten
from amp_zoo.trainer.trainer import Trainer

if TYPE_CHECKING:
    from amp_zoo.engine.task import Task
    from amp_zoo.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

FAILED, REFUSED, SIGNALLED = 1, 2, 128  # exit codes; the last is added to a signal's number
_LONGEST_WORD = 80  # a swept path must not push a name past the file system's limit


def run_name(config: RunConfig, swept_keys: Sequence[str] = ()) -> str:
    """Name a run like optic_flow-amp-seed0, followed by its mode and whatever a sweep varies."""
    values = flatten(config.to_dict())
    words = [values["task.name"], config.precision.name, f"seed{config.seed}"]
    words += [config.mode] if config.mode != "train" else []
    for key in swept_keys:
        if key not in ("task", "precision", "seed", "mode"):
            words.append(f"{key}={values.get(key, values.get(f'{key}.name'))}"[-_LONGEST_WORD:])
    return re.sub(r"[^\w.=+-]+", "_", "-".join(words))


def run_job(job: Job, path: Path | None, suggest_next: bool = True) -> int:
    """Run a job in `path`, or else in a new folder. Print its results, and return its exit code."""
    trainer = _JobTrainer(job, path)
    summary = trainer.fit(resume=job.is_resume)
    print_closing(summary, trainer.folder, suggest_next)
    if summary["status"] == "interrupted":
        return SIGNALLED + signal.Signals[summary["signal"]]
    return 0 if summary["status"] == "finished" else FAILED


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
        from amp_zoo.engine.seeding import seed_generators

        task_class, task_config = import_name(self._job.task_class), self._job.task_config
        seed_generators(self._config.seed, "weights")
        if isinstance(task_config, dict):
            return _with_keywords(task_class, task_config)
        if self._config.mode != "train" and checkpoint:
            return task_class.restore(task_config, checkpoint.facts)
        return task_class(task_config)


def _with_keywords(task_class: Any, keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(task_class).bind(**keywords)
    except TypeError as error:
        raise UserError(
            f"The keys under `task` do not fit {task_class.__name__}: {error}."
        ) from None
    return task_class(**keywords)
