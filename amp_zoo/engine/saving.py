"""Write a training run's checkpoints, and restore the loop's state from one."""

import logging
import statistics
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from amp_zoo.distributed import ranks
from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.options.compiling import Compiled
from amp_zoo.engine.options.ema import WeightAverage
from amp_zoo.engine.resume import record_data_changes, restore_optimizers
from amp_zoo.engine.task import records_of
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.storage import DiskFull

log = logging.getLogger(__name__)


class Saver:
    """Knows all that a checkpoint holds. The loop says when to write one.

    Attributes:
        can_save: False while a step or a new stage has half changed the task.
        sample_counts: The sizes of the validation data and of the stage's training data.
        step_seconds: The times of the latest steps.
    """

    def __init__(
        self,
        run: Run,
        config: RunConfig,
        folder: RunFolder,
        loss_scale: LossScale,
        compiled: Compiled,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run, self._task, self._state = run, run.task, run.state
        self._config, self._folder, self._callbacks = config, folder, callbacks
        self._loss_scale, self._compiled = loss_scale, compiled
        self._saved_step = run.steps
        self.can_save = True
        self.sample_counts: dict[str, int] = {}
        self.step_seconds: deque[float] = deque(maxlen=1000)

    def set_stage(self, optimizers: Optimizers, average: WeightAverage, sample_count: int) -> None:
        """Save these from now on. A stage that takes no steps has no samples."""
        self._optimizers, self._average = optimizers, average
        self.sample_counts.pop("training", None)
        if sample_count:
            self.sample_counts["training"] = sample_count

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the optimisers, the EMA and the loss scale, once the checkpoint's stage is set."""
        state = self._state
        if state.stage is not None:
            restore_optimizers(self._optimizers, self._config, checkpoint)
            if state.ema_total:
                self._average.load(checkpoint.model)
        record_data_changes(self._task, state, self.sample_counts)
        if state.has_stalled:
            log.info("The run had stalled, so the search for a loss scale starts afresh.")
            state.skips_in_a_row = 0
        else:
            self._loss_scale.load_state_dict(checkpoint.scaler)
        state.failure = None

    def prepare_folder(self) -> None:
        """Make the folder that of a run in progress. Call it once nothing can refuse the run."""
        if not ranks.is_main():
            return
        self._folder.summary_file.unlink(missing_ok=True)
        if self._folder.steps_back:
            self._folder.step_back()
        self._folder.write_config(self._config)
        if self._run.is_resumed and self._state.best is None:
            self._folder.set_best_aside(self._state.steps)

    def save_last(self) -> None:
        """Write `last.pt`, from which the run can resume, unless the task is half changed."""
        if not self.can_save:
            return
        if ranks.is_main() and self._saved_step != self._state.steps:
            self._folder.keep_last_as_previous()
        self._saved_step = self._state.steps
        self._save(self._folder.last_checkpoint, to_resume=True)

    def save_after_failure(self) -> None:
        try:
            self.save_last()
        except DiskFull as full:  # the first error is the one that the summary must give
            log.error("%s", full)

    def save_best(self) -> None:
        self._save(self._folder.best_checkpoint, to_resume=False)

    def save_after_stage(self, stage: str) -> None:
        self._save(self._folder.stage_checkpoint(stage), to_resume=False)

    def _save(self, path: Path, to_resume: bool) -> None:
        state, records = self._state, records_of(self._task)
        state.skipped_files, state.data_listing = records.broken_files.reasons, records.data.stored
        state.compiled, state.sample_counts = self._compiled.names, dict(self.sample_counts)
        if self.step_seconds:
            state.step_seconds = statistics.median(self.step_seconds)
        for callback in self._callbacks:
            callback.before_save(self._run)
        if ranks.is_main():
            weights, raw_weights = self._average.split(self._task.state_dict())
            Checkpoint(
                config=self._config.to_dict(),
                facts=self._task.facts(),
                model=weights,
                optimizers=self._optimizers.state_dict() if to_resume else {},
                scaler=self._loss_scale.state_dict(),
                state=state,
                raw_weights=raw_weights if to_resume else {},
            ).save(path)
