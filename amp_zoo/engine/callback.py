"""`amp_zoo.Callback`: watch a training run, or stop it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.engine.inference import Evaluation
from amp_zoo.engine.step import Step
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Progress
from amp_zoo.runs.state import RunState


@dataclasses.dataclass
class Run:
    """A training run, as its callbacks see it.

    Attributes:
        task: The task that is being trained.
        folder: The run folder.
        total_steps: The step count at which training will end.
        logged: What the task gave to `Task.log` in the last step, by name. It is fetched from the
            device in the steps that are logged (see `trainer.log_every`), and is else empty.
    """

    task: Task
    folder: Path
    total_steps: int
    logged: dict[str, float] = dataclasses.field(default_factory=dict, kw_only=True)
    # These are the engine's, for its own callbacks. They are not public, and may change.
    state: RunState
    is_resumed: bool
    step: Step = dataclasses.field(init=False)  # the current stage's
    step_seconds: float = 0.0  # of the last step, without loading
    is_logged_step: bool = False
    has_finished: bool = False

    @property
    def steps(self) -> int:
        """The number of steps taken so far, skipped ones included."""
        return self.state.steps

    @property
    def skipped_steps(self) -> int:
        return self.state.skipped_steps

    @property
    def metrics(self) -> Mapping[str, float]:
        """The metrics of the latest evaluation."""
        return self.state.metrics

    @property
    def is_main(self) -> bool:
        """Whether this process is rank 0, which should be the only one to write or print."""
        return ranks.is_main()

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End training on all ranks. A step that has begun, as in `before_step`, is completed.

        The run is then scored and saved, and its status is `finished`. The summary's
        `stopped_early` holds `reason`.
        """
        self.state.stopped_early = reason


class Callback:
    """Is told what happens during training. Override any of the methods; all get the `Run`.

    Under torchrun, every rank calls its own callbacks. A callback's attributes are not saved in
    checkpoints.

    Example:
        class StopWhenGood(amp_zoo.Callback):
            def after_evaluation(self, run, evaluation):
                if evaluation.metrics["accuracy"] > 0.99:
                    run.stop("accuracy reached 0.99")

        amp_zoo.Trainer(task, "outputs/run", callbacks=[StopWhenGood()]).fit()
    """

    def on_start(self, run: Run) -> None:
        """Called once, before the first evaluation and step, also when a run resumes."""

    def before_step(self, run: Run, batches: Sequence[Any], progress: Progress) -> None:
        """Called before each step, with its micro-batches, which are still on the CPU."""

    def before_backward(self, run: Run, loss: Tensor) -> None:
        """Called before each backward pass of a step, with its loss, which is not yet scaled."""

    def on_stall(self, run: Run, batches: Sequence[Any], progress: Progress) -> bool:
        """Called when a skipped step is about to fail the run.

        That is after too many in a row, at the loss scale's floor, or once weights are not finite.
        Return True if you have removed the cause. The step is then taken again, a few times at
        most, from the initial loss scale.
        """
        return False

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        """Called after each step. It was applied if `result.finite`, and else skipped."""

    def after_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """Called after the validation data has been scored."""

    def before_save(self, run: Run) -> None:
        """Called before each checkpoint is written: the time to flush a log."""

    def on_end(self, run: Run) -> None:
        """Called once when training ends, however it ends."""
