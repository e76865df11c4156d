"""The entry point of `python -m amp_zoo`: check every job first, and then run them."""

import itertools
import logging
import signal
from collections.abc import Sequence

import yaml

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.arguments import Arguments
from amp_zoo.cli.compose import load_job
from amp_zoo.cli.configs import hydra_initialised
from amp_zoo.cli.help import help_text
from amp_zoo.cli.jobs import FAILED, REFUSED, SIGNALLED, run_job
from amp_zoo.cli.sweep import sweep
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError
from amp_zoo.terminal import printing_log

log = logging.getLogger(__name__)

_FOR_MANY_RANKS = ("train", "evaluate")


def main(argv: Sequence[str]) -> int:
    """Run a command line. Return 0, or 1 if a run failed, 2 for bad input, or 128 + a signal."""
    with printing_log(), hydra_initialised():
        try:
            return _dispatch(Arguments.parse(argv))
        except UserError as error:
            log.error("%s", error)
            return REFUSED
        except OSError as error:
            log.error("%s", f"{error.filename}: {error.strerror}." if error.filename else error)
            return FAILED
        except KeyboardInterrupt:
            log.error("Stopped at once. A run keeps its last checkpoint.")
            return SIGNALLED + signal.SIGINT


def _dispatch(arguments: Arguments) -> int:
    if arguments.help:
        print(help_text())
        return 0
    jobs = [load_job(texts) for texts in itertools.product(*arguments.choices())]
    if arguments.show_config:
        print(yaml.safe_dump_all([job.config.to_dict() for job in jobs], sort_keys=False), end="")
        return 0
    if ranks.world_size() > 1 and (
        arguments.multirun or jobs[0].config.mode not in _FOR_MANY_RANKS
    ):
        what = "-m" if arguments.multirun else f"mode={jobs[0].config.mode}"
        raise UserError(f"{what} runs in one process. Start it without torchrun.")
    if arguments.multirun:
        return sweep(arguments, jobs)
    keep_freed_memory()
    return run_job(jobs[0], jobs[0].output_dir)
