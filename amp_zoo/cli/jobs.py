"""Run one job of the command line, and turn its outcome into an exit code."""

import contextlib
import functools
import logging
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.arguments import path_override
from amp_zoo.cli.closing import next_steps, print_closing
from amp_zoo.cli.compose import Job
from amp_zoo.cli.former_defaults import with_former_defaults
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import OUTPUTS, RunFolder, make_folder, new_folder, opened_for_all_ranks
from amp_zoo.settings.trees import flatten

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
            value = values.get(key, values.get(f"{key}.name"))
            value = float(f"{value:.6g}") if isinstance(value, float) else value
            words.append(f"{key}={value}"[-_LONGEST_WORD:])
    return re.sub(r"[^\w.=+-]+", "_", "-".join(words))


class SingleRun:
    """The one job of a command without -m. Hydra calls `run`, with `overrides`."""

    def __init__(self, job: Job) -> None:
        self._job, self._path = job, job.folder("hydra.run.dir")
        self._error: Exception | None = None
        if self._path is None and ranks.world_size() == 1:  # else rank 0 chooses, once all have met
            self._path = new_folder(OUTPUTS, run_name(job.config)).resolve()
        folder = self._path if self._path and ranks.is_main() else Path()
        make_folder(folder)
        self.overrides = [*job.composition.all_overrides, path_override("hydra.run.dir", folder)]

    def run(self, _: DictConfig) -> None:
        try:
            self._summary, self._folder = run_job(self._job, self._path)
        except (UserError, OSError) as error:  # Hydra would print a line of its own before ours
            self._error = error

    def close(self) -> int:
        """Print the results, and return the exit code."""
        if self._error:
            raise self._error
        steps = next_steps(self._summary, self._folder, self._job)
        print_closing(self._summary, self._folder, steps)
        return exit_code(self._summary)


def run_job(job: Job, path: Path | None) -> tuple[dict[str, Any], RunFolder]:
    """Run a job in `path`, or else in a new folder. Return its summary and its folder."""
    keep_freed_memory()
    if path:
        # It may hold no run. If it is damaged, opening it will say so.
        with contextlib.suppress(UserError):
            job = with_former_defaults(job, [RunFolder(path).read_config()])
    stored = job.composition.stored
    with opened_for_all_ranks(
        lambda: path or new_folder(OUTPUTS, run_name(job.config)),
        job.config,
        job.is_resume,
        steps_back=stored is not None and stored.steps_back,
    ) as (folder, finished):
        if finished:
            log.info("This run has already finished, and is left as it is.")
            return finished, folder
        # torch takes seconds to import, so that waits until the config is stored for `resume=`.
        from amp_zoo.trainer.modes import run_mode

        return run_mode(job.config, folder, functools.partial(_task_of, job), [])[0], folder


def _task_of(job: Job, checkpoint: "Checkpoint | None") -> "Task":
    from amp_zoo.cli.unlisted_split import recover_listing

    if checkpoint and not checkpoint.state.data_listing:
        checkpoint.state.data_listing = recover_listing(job, checkpoint)
    return job.build_task(checkpoint)


def exit_code(summary: Mapping[str, Any]) -> int:
    if summary["status"] == "interrupted":
        return SIGNALLED + signal.Signals[summary["signal"]]
    return 0 if summary["status"] == "finished" else FAILED
