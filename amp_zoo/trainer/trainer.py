"""`amp_zoo.Trainer`: train a task from Python, without Hydra."""

import logging
import os
import signal
from collections.abc import Iterable, Mapping
from typing import Any

from amp_zoo.engine.callback import Callback
from amp_zoo.engine.task import Task
from amp_zoo.errors import UserError
from amp_zoo.runs.checkpoint import load_weights
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder, opened_for_all_ranks
from amp_zoo.runs.terminal import printing_log
from amp_zoo.settings.schema import absolute, parse
from amp_zoo.trainer.modes import find_checkpoint, run_mode

log = logging.getLogger(__name__)


class Trainer:
    """Trains a `Task` in any precision, and writes a run folder, as the command line does.

    Args:
        task: What to train. It is moved to the device, and trained in place. With `ema`, it ends
            with the averaged weights.
        output_dir: The run folder, for checkpoints, the log, TensorBoard and `summary.json`.
        precision: "fp32", "tf32", "amp", "amp_bf16", "amp_naive", "half" or "fp32_nudged". Or a
            mapping of the `precision.` keys, such as `{"name": "amp", "keep_fp32": ["head"]}`.
        seed: Seeds the batches and all random numbers in training. It does not seed the initial
            weights, which `task` already has.
        device: "auto" (CUDA if there is one, else the CPU), or a name such as "cuda:1".
        callbacks: Your own `Callback`s. They are called after the built-in ones.
        logger: "wandb" or "mlflow", to log there as well as to TensorBoard and `metrics.jsonl`.
            Or a mapping of the `logger.` keys, such as `{"name": "wandb", "project": "flow"}`.
        **options: The `trainer.` keys: `steps` or `epochs`, `batch_size`, `accumulate`, `patience`,
            `ema`, `freeze`, `activation_checkpointing` and so on.

    Raises:
        UserError: If an option is unknown or has a wrong value.

    Example:
        trainer = amp_zoo.Trainer(MyTask(), "outputs/run", precision="amp", steps=500)
        summary = trainer.fit(raise_on_failure=True)
        print(summary["metrics"])
    """

    def __init__(
        self,
        task: Task,
        output_dir: str | os.PathLike[str],
        *,
        precision: str | Mapping[str, Any] = "amp",
        seed: int = 0,
        device: str = "auto",
        callbacks: Iterable[Callback] = (),
        logger: str | Mapping[str, Any] = "tensorboard",
        **options: Any,
    ) -> None:
        if "steps" in options and options.get("epochs") is not None:
            raise UserError("Give steps or epochs, not both.")
        self._task, self._path = task, absolute(output_dir)
        self._callbacks = list(callbacks)
        values = {
            "task": {"name": type(task).__name__},
            "precision": {"name": precision} if isinstance(precision, str) else precision,
            "seed": seed,
            "device": str(device),
            "trainer": options,
            "logger": {"name": logger} if isinstance(logger, str) else logger,
        }
        self._config = parse(RunConfig, values)

    def fit(self, resume: bool = False, *, raise_on_failure: bool = False) -> dict[str, Any]:
        """Train, and return the content of `summary.json`.

        If the folder holds an unfinished run with the same options, that run goes on. The global
        random number generators are left as they were.

        Args:
            resume: Go on with the folder's run even if the options have changed, or if a callback
                stopped it early. Otherwise a folder with other options is refused.
            raise_on_failure: Raise the error that failed the run, once the summary is written.
                Ctrl-C then raises KeyboardInterrupt, and SIGTERM SystemExit, once the run is saved.
                Otherwise `fit` returns, with a `status` of "failed" or "interrupted" to check.

        Raises:
            UserError: If the run cannot start: a wrong device, folder or data set, say.
        """
        config, task = self._config, self._task
        opened = opened_for_all_ranks(lambda: self._path, config, resume)
        with printing_log(), opened as (folder, finished):
            if finished and self._load_finished_run(folder):
                return finished
            summary, error = run_mode(config, folder, lambda checkpoint: task, self._callbacks)
        if error is not None and raise_on_failure:
            raise error
        if summary["signal"] and raise_on_failure:
            number = signal.Signals[summary["signal"]]
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        return summary

    def _load_finished_run(self, folder: RunFolder) -> bool:
        """Load a finished run's weights into the task. Return False if they are gone."""
        if (checkpoint := find_checkpoint(self._config, folder)) is None:
            return False
        log.warning(
            "%s holds a finished run, so its weights are loaded and nothing is trained. "
            "If the task has changed, choose another output_dir.",
            folder.path,
        )
        load_weights(self._task, checkpoint.model, f"The run in {folder.path}")
        return True
