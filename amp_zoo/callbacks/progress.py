"""Show progress: a bar on a terminal, or a plain line now and then in a pipe or a log."""

import datetime
import logging
import sys
import time

from rich import progress as rich_progress
from rich.console import Console

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task_types import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay(Callback):
    def __init__(self, show_bar: bool = True) -> None:
        self._shows_bar = show_bar and sys.stdout.isatty()
        self._bar = rich_progress.Progress(
            rich_progress.BarColumn(bar_width=None),
            rich_progress.TextColumn("{task.description}", markup=False),
            console=Console(),
            expand=True,
            transient=True,
            refresh_per_second=4,
        )
        self._started = self._last_line = 0.0

    def on_start(self, run: Run) -> None:
        self._first = run.steps + 1
        self._row = self._bar.add_task("", total=run.total_steps, completed=run.steps)
        if self._shows_bar:
            self._bar.start()

    def after_step(self, run: Run, progress: Progress, result: StepResult) -> None:
        now, done, total = time.monotonic(), run.steps, run.total_steps
        if done == self._first:  # the first step warms up, and says nothing of the pace
            self._started, left = now, "-:--:--"
        else:
            pace = (now - self._started) / (done - self._first)
            left = str(datetime.timedelta(seconds=round(pace * (total - done))))
        text = (
            f"step {done}/{total}  loss {sum(result.losses.values()):.4g}  scale {result.scale:g}  "
            f"skipped {run.skipped_steps}  {left} left"
        )
        self._bar.update(self._row, completed=done, description=text)
        if now - self._last_line >= _SECONDS_BETWEEN_LINES or done in (self._first, total):
            self._last_line = now
            log.log(logging.DEBUG if self._shows_bar else logging.INFO, text)

    def on_end(self, run: Run) -> None:
        if self._shows_bar:
            self._bar.stop()
