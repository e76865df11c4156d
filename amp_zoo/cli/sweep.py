"""`-m`: hand the jobs to Hydra's launcher, and compare them when all have ended."""

import dataclasses
import gc
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.arguments import Arguments, path_override
from amp_zoo.cli.compose import Job, load_job
from amp_zoo.cli.jobs import FAILED, REFUSED, SIGNALLED, run_job, run_name
from amp_zoo.errors import UserError
from amp_zoo.runs.folder import OUTPUTS, RunFolder, make_folder, new_folder
from amp_zoo.terminal import printing_log, say, short_path

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _SweepJob:
    """What Hydra calls for each job. A launcher may pickle it, and call it on another machine."""

    folders: dict[str, Path]  # by config, as JSON
    stop_code: int = 0

    def __call__(self, _: DictConfig) -> int:
        if self.stop_code:
            return self.stop_code
        keep_freed_memory()
        hydra = HydraConfig.get()
        job = load_job([*hydra.overrides.task, *hydra.overrides.hydra])
        folder = RunFolder(self.folders[job.config.model_dump_json()])
        with printing_log():
            say(f"\nRun {hydra.job.num + 1} of {len(self.folders)}: {folder.path.name}")
            code = _run(job, folder)
        gc.collect()  # a task is full of cycles, and the next needs its memory
        self.stop_code = code if code > SIGNALLED else 0
        return code


def _run(job: Job, folder: RunFolder) -> int:
    try:
        return run_job(job, folder.path, suggest_next=False)
    except UserError as error:
        code, message = REFUSED, str(error)
        log.error("%s", message)
    except Exception as error:
        code, message = FAILED, f"Stopped by {type(error).__name__}: {error}"
        log.error("%s", traceback.format_exc())
    folder.record_failure_to_start(job.config, message)
    return code


def sweep(arguments: Arguments, jobs: Sequence[Job]) -> int:
    """Run all jobs and compare them. One that fails does not stop the others."""
    if any(job.is_resume for job in jobs):
        raise UserError("To go on with a sweep, repeat its command with the same output_dir.")
    typed = [str(x.input_line) for x in arguments.overrides if x.key_or_group != "output_dir"]
    _require_launcher(typed)
    root = jobs[0].output_dir or new_folder(OUTPUTS, "sweep").resolve()
    if RunFolder(root).config_file.exists():
        raise UserError(f"{root} holds a single run. Give the sweep another output_dir.")
    make_folder(root)
    folders = _folders(root, jobs, arguments.swept_keys)
    implied = [x for x in jobs[0].implied_groups if all(x in job.implied_groups for job in jobs)]
    code = _launch(_SweepJob(folders), [*implied, *typed, path_override("output_dir", root)])

    if code > SIGNALLED:
        stopped_by = signal.Signals(code - SIGNALLED).name
        say(f"Stopped by {stopped_by}. To go on, repeat with output_dir={short_path(root)}")
    elif any(job.config.mode == "train" for job in jobs):
        from amp_zoo.compare.publish import publish  # matplotlib is slow to import

        own = [folders[x.config.model_dump_json()] for x in jobs if _has_run(x, folders)]
        if len(own) < len(jobs):
            say("Nothing is compared, as some jobs found their folders taken by other runs.")
            return code
        publish(list(dict.fromkeys(own)), root, {})
        python = short_path(Path(sys.executable))
        say(f"Curves: {python} -m tensorboard.main --logdir {short_path(root)}")
    return code


def _has_run(job: Job, folders: dict[str, Path]) -> bool:
    """Return whether the job's folder holds its run, and not one of another config."""
    folder = RunFolder(folders[job.config.model_dump_json()])
    return folder.config_file.exists() and folder.holds(job.config)


def _launch(function: _SweepJob, overrides: list[str]) -> int:
    hydra = GlobalHydra.instance().hydra
    assert hydra is not None
    try:
        # Unlike hydra.main, this hands back what the jobs returned, wherever they ran.
        batches = hydra.multirun("config", function, overrides, with_log_configuration=False)
    except HydraException as error:
        raise UserError(str(error).strip().splitlines()[0]) from error
    except Exception as error:  # Slurm is missing, say, or it killed a job
        log.error("The launcher stopped: %s: %s", type(error).__name__, error)
        return FAILED
    return max(result.return_value for batch in batches for result in batch)


def _require_launcher(typed: Sequence[str]) -> None:
    known = GlobalHydra.instance().config_loader().get_group_options("hydra/launcher")
    for key, _, name in (text.partition("=") for text in typed):
        if key == "hydra/launcher" and name.startswith("submitit") and len(known) == 1:
            raise UserError(f"{key}={name} needs the extra for Slurm: pip install '.[slurm]'.")


def _folders(root: Path, jobs: Sequence[Job], swept_keys: Sequence[str]) -> dict[str, Path]:
    """Choose a folder for each config. TensorBoard shows its name as the run's."""
    names = {job.config.model_dump_json(): run_name(job.config, swept_keys) for job in jobs}
    if len(set(names.values())) < len(names):
        names = {config: f"{name}-job{n}" for n, (config, name) in enumerate(names.items())}
    return {config: root / name for config, name in names.items()}
