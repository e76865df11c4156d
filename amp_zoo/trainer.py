"""`amp_zoo.Trainer`: the engine without Hydra."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from amp_zoo.doctor import diagnose_step
from amp_zoo.engine.checkpoint import load_weights
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.modes import Run, build_policy, find_checkpoint
from amp_zoo.engine.run_folder import opened_for_all_ranks
from amp_zoo.engine.task import Task
from amp_zoo.engine.terminal import printing_log
from amp_zoo.settings import absolute, parse

log = logging.getLogger(__name__)


class Trainer:
    """Trains a task into a run folder, as the command line does.

    `precision` is a name, or a mapping of the `precision.` keys with `name` among them. The other
    keywords are the `trainer.` keys: `steps`, `batch_size`, `accumulate` and so on. `seed` keys the
    batches and all draws during training; the starting weights are those that `task` has.
    """

    def __init__(
        self,
        task: Task,
        output_dir: str | os.PathLike[str],
        *,
        precision: str | Mapping[str, Any] = "amp",
        seed: int = 0,
        device: str = "auto",
        **options: Any,
    ) -> None:
        self._task = task
        self._path = absolute(output_dir)
        values = {
            "task": {"name": type(task).__name__},
            "precision": {"name": precision} if isinstance(precision, str) else precision,
            "seed": seed,
            "device": str(device),
            "trainer": options,
        }
        self._config = parse(RunConfig, values)

    def fit(self, resume: bool = False) -> dict[str, Any]:
        """Train, or go on with the folder's run, and return the content of `summary.json`.

        A folder that holds a run with other options is refused, unless `resume` is true. Check
        the summary's `status`: a run that fails or is interrupted returns too.
        """
        config = self._config
        opened = opened_for_all_ranks(lambda: self._path, config, may_change_config=resume)
        with printing_log(), opened as (folder, summary):
            checkpoint = find_checkpoint(config, folder)
            if checkpoint and summary:
                log.warning(
                    "%s holds a finished run, so its weights are loaded and nothing is trained. "
                    "If the task has changed, choose another output_dir.",
                    folder.path,
                )
                load_weights(self._task, checkpoint.model, f"The run in {folder.path}")
                return summary
            policy = build_policy(config)
            return Run(self._task, policy, config, folder, checkpoint, diagnose_step).execute()
