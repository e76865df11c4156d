"""Show the progress of training, with each step's loss and loss scale."""

import contextlib

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task_types import Progress
from amp_zoo.runs.progress import ProgressBar


class ProgressDisplay(Callback):
    def __init__(self, show_bar: bool = True) -> None:
        self._show_bar, self._open = show_bar, contextlib.ExitStack()

    def on_start(self, run: Run) -> None:
        self._first = run.steps + 1
        bar = ProgressBar("step", run.total_steps, run.steps, self._show_bar)
        self._bar = self._open.enter_context(bar)

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        loss = sum(result.losses.values())
        details = f"loss {loss:.4g}  scale {result.scale:g}  skipped {run.skipped_steps}"
        self._bar.update(run.steps, details, run.steps in (self._first, run.total_steps))

    def on_end(self, run: Run) -> None:
        self._open.close()
