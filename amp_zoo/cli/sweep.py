"""`-m`: hand the jobs to Hydra's sweeper and launcher, and compare or rank them at the end."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import signal
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from amp_zoo.cli.arguments import path_override
from amp_zoo.cli.closing import print_closing
from amp_zoo.cli.compose import Job, load_job
from amp_zoo.cli.configs import hydra_app
from amp_zoo.cli.former_defaults import with_former_defaults
from amp_zoo.cli.jobs import FAILED, REFUSED, SIGNALLED, exit_code, run_job
from amp_zoo.cli.plan import Plan
from amp_zoo.cli.sweep_folders import SweepFolders
from amp_zoo.cli.sweeper import sweeper_overrides
from amp_zoo.compare.files import HYDRA_FILES, REPORT_FILES, require_no_foreign_files
from amp_zoo.errors import UserError
from amp_zoo.runs.folder import OUTPUTS, RunFolder, make_folder, new_folder
from amp_zoo.runs.scores import score_of
from amp_zoo.runs.storage import DiskFull, atomic_write
from amp_zoo.runs.terminal import printing_log, say, short_path

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Outcome:
    """How one job ended."""

    code: int
    folder: str | None = None  # None if its config was refused
    score: float | None = None
    is_taken: bool = False  # its folder holds another run


class _Stopped(BaseException):
    """Ends a sweep after a signal. Hydra would take an `Exception` for a failed job, and go on."""


@dataclasses.dataclass
class _SweepJob:
    """What Hydra calls for each job. A launcher may pickle it, and call it on another machine."""

    folders: SweepFolders
    outcomes: Path  # each job leaves a file here, as not every sweeper hands its results back
    count: int | None  # of jobs; None in a search
    held_back: list[str]  # overrides that Hydra was not given
    is_stopped: bool = False

    def run(self, _: DictConfig) -> float | None:
        """Run the job, and return its primary metric."""
        if self.is_stopped:
            raise _Stopped
        number = HydraConfig.get().job.num
        with printing_log():
            outcome = self._outcome(number)
        with atomic_write(self.outcomes / f"{number:06}.json") as file:
            file.write(json.dumps(dataclasses.asdict(outcome)).encode())
        gc.collect()  # a task is full of cycles, and the next needs its memory
        self.is_stopped = outcome.code > SIGNALLED
        if self.count is None and outcome.score is None:
            raise RuntimeError(f"Run {number + 1} has no score.")  # Optuna counts it as failed
        return outcome.score

    def _outcome(self, number: int) -> _Outcome:
        hydra = HydraConfig.get()
        title = f"\nRun {number + 1}" + (f" of {self.count}" if self.count else "")
        texts = [*self.held_back, *hydra.overrides.task, *hydra.overrides.hydra]
        try:
            with contextlib.chdir(hydra.runtime.cwd):  # typed paths start where they were typed
                job = load_job(texts, str(hydra.job.config_name), number)
                # Also for a job that has not begun, or it could not be compared with the others.
                job = with_former_defaults(job, self.folders.existing.values())
        except UserError as error:  # a value that a search has chosen
            say(title)
            log.error("%s", error)
            return _Outcome(REFUSED)
        has_subdir = bool(hydra.sweep.subdir)
        path = Path(hydra.runtime.output_dir) if has_subdir else self.folders.choose(job.config)
        say(f"{title}: {path.name}")
        if hydra.job.chdir and not has_subdir:
            make_folder(path)
            os.chdir(path)  # Hydra went to the root, and goes back when the job has ended
        return _run_in(job, RunFolder(path))


def _run_in(job: Job, folder: RunFolder) -> _Outcome:
    try:
        summary, _ = run_job(job, folder.path)
    except (UserError, DiskFull) as error:
        code, message = REFUSED if isinstance(error, UserError) else FAILED, str(error)
        log.error("%s", message)
    except Exception as error:
        code, message = FAILED, f"Stopped by {type(error).__name__}: {error}"
        log.error("%s", traceback.format_exc())
    else:
        print_closing(summary, folder)
        code = exit_code(summary)
        score = None if code else score_of(summary, job.config.trainer.patience)
        return _Outcome(code, str(folder.path), score)
    folder.record_failure_to_start(job.config, message)
    is_own = False
    with contextlib.suppress(UserError):
        is_own = folder.holds(job.config)
    return _Outcome(code, str(folder.path), is_taken=not is_own)


def sweep(plan: Plan, jobs: Sequence[Job]) -> int:
    """Run all jobs, and compare or rank them. One that fails does not stop the others."""
    if any(job.is_resume for job in jobs):
        raise UserError("To go on with a sweep, repeat its command with the same output_dir.")
    overrides, held_back = sweeper_overrides(plan, jobs)
    root = jobs[0].folder("hydra.sweep.dir") or new_folder(OUTPUTS, "sweep").resolve()
    if RunFolder(root).config_file.exists():
        raise UserError(f"{root} holds a single run. Give the sweep another output_dir.")
    require_no_foreign_files(root, REPORT_FILES | HYDRA_FILES)
    make_folder(root)
    overrides += [path_override("hydra.sweep.dir", root), "hydra.mode=MULTIRUN", "--multirun"]

    error = None
    with tempfile.TemporaryDirectory(prefix=".jobs-", dir=root) as name:
        folders, count = SweepFolders(root, plan, jobs), None if plan.is_search else len(jobs)
        job = _SweepJob(folders, Path(name), count, held_back)
        try:
            with (
                contextlib.suppress(_Stopped),
                hydra_app(job.run, plan.config_name, overrides) as app,
            ):
                app()
        except Exception as raised:  # Slurm is missing, say, or it killed a job
            error = raised
        files = sorted(Path(name).glob("*.json"))
        outcomes = [_Outcome(**json.loads(file.read_bytes())) for file in files]
    code = _exit_code(plan, outcomes, error)

    if code > SIGNALLED:
        stopped_by = signal.Signals(code - SIGNALLED).name
        say(f"Stopped by {stopped_by}. To go on, repeat with output_dir={short_path(root)}")
    elif error and not plan.is_search:
        say(f"Nothing is compared. To go on, repeat with output_dir={short_path(root)}")
    elif any(outcome.is_taken for outcome in outcomes):
        say("Nothing is compared, as some jobs found their folders taken by other runs.")
    elif any(job.config.mode == "train" for job in jobs) and any(x.folder for x in outcomes):
        from amp_zoo.compare.publish import publish  # matplotlib is slow to import

        publish(list(dict.fromkeys(Path(x.folder) for x in outcomes if x.folder)), root, {})
    return code


def _exit_code(plan: Plan, outcomes: Sequence[_Outcome], error: Exception | None) -> int:
    """Return the jobs' highest exit code. For a search, failed trials are part of its work."""
    code = max((outcome.code for outcome in outcomes), default=0)
    failed = sum(outcome.score is None for outcome in outcomes)
    if code > SIGNALLED:
        return code
    if plan.is_search and failed:
        log.warning("%d of %d trials have no score.", failed, len(outcomes))
    if plan.is_search and outcomes and failed == len(outcomes):
        return max(code, FAILED)
    if error:
        log.error("The sweep stopped: %s: %s", type(error).__name__, error)
        return FAILED
    return 0 if plan.is_search else code
