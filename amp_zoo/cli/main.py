"""The entry point of `python -m amp_zoo`: check every job first, and then run them."""

import logging
import signal
from collections.abc import Sequence

from amp_zoo.cli import show
from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.arguments import Arguments
from amp_zoo.cli.completion import shell_completion
from amp_zoo.cli.configs import hydra_initialised
from amp_zoo.cli.help import help_text
from amp_zoo.cli.jobs import FAILED, REFUSED, SIGNALLED, run_alone
from amp_zoo.cli.plan import Plan
from amp_zoo.cli.sweep import sweep
from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError
from amp_zoo.runs.terminal import printing_log

log = logging.getLogger(__name__)

_FOR_MANY_RANKS = ("train", "evaluate")


def main(argv: Sequence[str]) -> int:
    """Run a command line. Return 0, or 1 if a run failed, 2 for bad input, or 128 + a signal."""
    with printing_log():
        try:
            arguments = Arguments.parse(argv)
            if arguments.shell_completion:
                shell_completion(arguments.overrides)
                return 0
            with hydra_initialised(arguments.config_dir, arguments.config_path):
                return 0 if _show(arguments) else _run(Plan(arguments))
        except UserError as error:
            log.error("%s", error)
            return REFUSED
        except OSError as error:
            log.error("%s", f"{error.filename}: {error.strerror}." if error.filename else error)
            return FAILED
        except KeyboardInterrupt:
            log.error("Stopped at once. A run keeps its last checkpoint.")
            return SIGNALLED + signal.SIGINT


def _show(arguments: Arguments) -> bool:
    """Print what a flag such as `--help` or `--cfg` asks for. Return False if there is none."""
    if arguments.help:
        print(help_text())
    elif arguments.version:
        show.versions()
    elif arguments.hydra_help:
        show.hydra_help()
    elif arguments.info:
        show.info(Plan(arguments).first, arguments.info)
    elif arguments.cfg:
        show.configs(Plan(arguments), arguments)
    else:
        return False
    return True


def _run(plan: Plan) -> int:
    jobs = plan.checked_jobs()
    if ranks.world_size() > 1 and (plan.is_sweep or jobs[0].config.mode not in _FOR_MANY_RANKS):
        what = "-m" if plan.is_sweep else f"mode={jobs[0].config.mode}"
        raise UserError(f"{what} runs in one process. Start it without torchrun.")
    if plan.is_sweep:
        return sweep(plan, jobs)
    keep_freed_memory()
    return run_alone(jobs[0])
