"""Run one job of the command line, and turn its outcome into an exit code."""

import inspect
import logging
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amp_zoo.cli.closing import print_closing
from amp_zoo.cli.compose import Job, import_name
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.run_folder import OUTPUTS, RunFolder, new_folder, opened_for_all_ranks
from amp_zoo.errors import UserError
from amp_zoo.settings import flatten

log = logging.getLogger(__name__)

FAILED, REFUSED, SIGNALLED = 1, 2, 128  # exit codes; the last is added to a signal's number
_LONGEST_WORD = 80  # a swept path must not push a name past the file system's limit


def run_name(config: RunConfig, swept_keys: Sequence[str] = ()) -> str:
    """Like optic_flow-amp-seed0, followed by the mode and whatever else a sweep varies."""
    values = flatten(config.to_dict())
    words = [values["task.name"], config.precision.name, f"seed{config.seed}"]
    words += [config.mode] if config.mode != "train" else []
    for key in swept_keys:
        if key not in ("task", "precision", "seed", "mode"):
            words.append(f"{key}={values.get(key, values.get(f'{key}.name'))}"[-_LONGEST_WORD:])
    return re.sub(r"[^\w.=+-]+", "_", "-".join(words))


def run_job(job: Job, path: Path | None, suggest_next: bool = True) -> int:
    def choose() -> Path:
        return path or new_folder(OUTPUTS, run_name(job.config))

    with opened_for_all_ranks(choose, job.config, job.is_resume, job.steps_back) as (
        folder,
        summary,
    ):
        if summary:
            log.info("This run has already finished, and is left as it is.")
        else:
            summary = _execute(job, folder)
    print_closing(summary, folder, suggest_next)
    if summary["status"] == "interrupted":
        return SIGNALLED + signal.Signals[summary["signal"]]
    return 0 if summary["status"] == "finished" else FAILED


def _execute(job: Job, folder: RunFolder) -> dict[str, Any]:
    # torch takes seconds to import. By now the config is checked, and stored for `resume=`.
    from amp_zoo.doctor import diagnose_step
    from amp_zoo.engine.modes import Run, build_policy, find_checkpoint
    from amp_zoo.engine.seeding import seed_generators

    config = job.config
    policy = build_policy(config)
    checkpoint = find_checkpoint(config, folder)
    task_class = import_name(job.task_class)
    seed_generators(config.seed, "weights")
    if isinstance(job.task_config, dict):
        task = _with_keywords(task_class, job.task_config)
    elif config.mode != "train" and checkpoint:
        task = task_class.restore(job.task_config, checkpoint.facts)
    else:
        task = task_class(job.task_config)
    return Run(task, policy, config, folder, checkpoint, diagnose_step).execute()


def _with_keywords(task_class: Any, keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(task_class).bind(**keywords)
    except TypeError as error:
        raise UserError(
            f"The keys under `task` do not fit {task_class.__name__}: {error}."
        ) from None
    return task_class(**keywords)
