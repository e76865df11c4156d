"""Show progress: a bar on a terminal, or a plain line now and then in a pipe or a log."""

import contextlib
import datetime
import functools
import logging
import sys
import time
from typing import Self

from rich import progress as rich_progress
from rich.console import Console

from amp_zoo.distributed import ranks

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@functools.cache
def _display() -> rich_progress.Progress:
    """Return the display that all bars share, as a terminal can have only one."""
    return rich_progress.Progress(
        rich_progress.BarColumn(bar_width=None),
        rich_progress.TextColumn("{task.description}", markup=False),
        console=Console(),
        expand=True,
        transient=True,
        refresh_per_second=4,
    )


class ProgressBar(contextlib.AbstractContextManager["ProgressBar"]):
    """Shows "`what` 3/`total`" and the time left, until its block ends. Bars can be nested."""

    def __init__(self, what: str, total: int, done: int = 0, show_bar: bool = True) -> None:
        self._what, self._total, self._done = what, total, done
        self._shows_bar = show_bar and sys.stdout.isatty() and ranks.is_main()
        self._first: tuple[int, float] | None = None  # the first count, and its time

    def __enter__(self) -> Self:
        self._last_line = time.monotonic()
        if self._shows_bar:
            self._row = _display().add_task(self._what, total=self._total, completed=self._done)
            _display().start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._shows_bar:
            _display().remove_task(self._row)
            if not _display().tasks:
                _display().stop()

    def update(self, done: int, details: str = "", always_log: bool = False) -> None:
        now, left = time.monotonic(), "-:--:--"
        self._first = self._first or (done, now)  # the first warms up, and says nothing of the pace
        if done > self._first[0]:
            pace = (now - self._first[1]) / (done - self._first[0])
            left = str(datetime.timedelta(seconds=round(pace * (self._total - done))))
        parts = f"{self._what} {done}/{self._total}", details, f"{left} left"
        text = "  ".join(filter(None, parts))
        if self._shows_bar:
            _display().update(self._row, completed=done, description=text)
        if always_log or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.log(logging.DEBUG if self._shows_bar else logging.INFO, "%s", text)
