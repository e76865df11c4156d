"""The entry point of `python -m amp_zoo`: check every job, and then let Hydra run them."""

import logging
import signal
from collections.abc import Sequence

from amp_zoo.cli.arguments import Arguments
from amp_zoo.cli.configs import config_folders, hydra_app, hydra_initialised, searching
from amp_zoo.cli.jobs import FAILED, REFUSED, SIGNALLED, SingleRun
from amp_zoo.cli.plan import Plan
from amp_zoo.cli.show import show
from amp_zoo.cli.sweep import sweep
from amp_zoo.errors import UserError
from amp_zoo.runs.terminal import printing_log

log = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    """Run a command line. Return 0, or 1 if a run failed, 2 for bad input, or 128 + a signal."""
    with printing_log():
        try:
            arguments = Arguments.parse(argv)
            with searching(folders := config_folders(arguments)):
                if show(arguments, folders):
                    return 0
                with hydra_initialised(folders):
                    plan = Plan(arguments)
                    jobs = plan.checked_jobs()
                if plan.is_sweep:
                    return sweep(plan, jobs)
                single = SingleRun(jobs[0])
                with hydra_app(single.run, plan.config_name, single.overrides) as app:
                    app()
                return single.close()
        except UserError as error:
            log.error("%s", error)
            return REFUSED
        except OSError as error:
            log.error("%s", f"{error.filename}: {error.strerror}." if error.filename else error)
            return FAILED
        except KeyboardInterrupt:
            log.error("Stopped at once. A run keeps its last checkpoint.")
            return SIGNALLED + signal.SIGINT
