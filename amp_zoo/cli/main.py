"""Check every job of a command line, then run them and exit once."""

import contextlib
import itertools
import logging
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.arguments import Arguments, path_override
from amp_zoo.cli.compose import Job, load_job
from amp_zoo.cli.configs import CONFIG_DIR, hydra_initialised
from amp_zoo.cli.help import help_text
from amp_zoo.cli.jobs import OUTPUTS, run_job, sweep_names
from amp_zoo.engine.run_folder import make_folder, new_folder
from amp_zoo.engine.terminal import printing_log
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

_FAILED = 1
_REFUSED = 2
_SIGNALLED = 128


def main(argv: Sequence[str]) -> int:
    """Return 0 if all runs finished, 1 if one failed, 2 for bad input, or 128 + a signal."""
    with printing_log():
        try:
            return _dispatch(Arguments.parse(argv))
        except UserError as error:
            log.error("%s", error)
            return _REFUSED
        except KeyboardInterrupt:
            log.error("Stopped at once. A run keeps its last checkpoint.")
            return _SIGNALLED + signal.SIGINT


def _dispatch(arguments: Arguments) -> int:
    with hydra_initialised():
        if arguments.help:
            print(help_text())
            return 0
        jobs = [load_job(texts) for texts in itertools.product(*arguments.choices())]
    if arguments.show_config:
        print(yaml.safe_dump_all([job.config.to_dict() for job in jobs], sort_keys=False), end="")
        return 0
    keep_freed_memory()
    return _sweep(arguments, jobs) if arguments.multirun else run_job(jobs[0], jobs[0].output_dir)


def _sweep(arguments: Arguments, jobs: list[Job]) -> int:
    """Hand the jobs to Hydra's launcher. One that fails does not stop the others."""
    if any(job.is_resume for job in jobs):
        raise UserError("To go on with a sweep, repeat its command with the same output_dir.")
    root = jobs[0].output_dir or new_folder(OUTPUTS, "sweep").resolve()
    make_folder(root)
    names = sweep_names([job.config for job in jobs], arguments.swept_keys)
    codes = [0]

    @hydra.main(version_base="1.3", config_path=str(CONFIG_DIR), config_name="config")
    def launch(_: DictConfig) -> None:
        if max(codes) > _SIGNALLED:
            return
        overrides = HydraConfig.get().overrides
        try:
            job = load_job([*overrides.task, *overrides.hydra])
            codes.append(run_job(job, root / names[job.config.model_dump_json()]))
        except UserError as error:
            log.error("%s", error)
            codes.append(_REFUSED)
        except Exception:
            log.error("%s", traceback.format_exc())
            codes.append(_FAILED)

    typed = [str(x.input_line) for x in arguments.overrides if x.key_or_group != "output_dir"]
    implied = [x for x in jobs[0].implied_groups if all(x in job.implied_groups for job in jobs)]
    with _argv(["--multirun", *implied, *typed, path_override("output_dir", root)]):
        launch()
    return max(codes)


@contextlib.contextmanager
def _argv(arguments: list[str]) -> Iterator[None]:
    """`hydra.main` reads its overrides from nowhere else."""
    before, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = before
