"""What a run prints: its log, and a progress bar on a terminal or plain lines in a pipe."""

import contextlib
import datetime
import logging
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rich import progress
from rich.console import Console

from amp_zoo.engine import ranks

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def say(text: str, is_problem: bool = False) -> None:
    """Looks the stream up each time, as a live progress bar swaps it to print above itself."""
    if not (is_problem or ranks.is_first()):
        return
    stream = sys.stderr if is_problem else sys.stdout
    try:
        print(text, file=stream, flush=True)
    except UnicodeEncodeError:  # a user's path or class name, in an ASCII locale
        say(text.encode("ascii", "backslashreplace").decode(), is_problem)
    except BrokenPipeError:  # `| head` must not end a run
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def short_path(path: Path) -> str:
    """As the user would type it."""
    path = path.absolute()
    is_below = path.is_relative_to(Path.cwd())
    return shlex.quote(str(path.relative_to(Path.cwd()) if is_below else path))


class _PrintHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        where = "" if ranks.is_first() else f" on rank {ranks.own()}"
        label = f"{record.levelname.capitalize()}{where}: " if is_problem else ""
        say(label + record.getMessage().rstrip(), is_problem)


def _log_thread_error(event: threading.ExceptHookArgs) -> None:
    """TensorBoard writes in a thread, which a full disk ends."""
    log.debug("Traceback of the thread:", exc_info=event.exc_value)
    log.warning("A background thread stopped: %s", event.exc_value)


@contextlib.contextmanager
def printing_log() -> Iterator[None]:
    """Print the log, and Python's warnings with it. Tracebacks go to the log file alone."""
    handler = _PrintHandler(logging.INFO if ranks.is_first() else logging.ERROR)
    loggers = logging.getLogger("amp_zoo"), logging.getLogger("py.warnings")
    with contextlib.ExitStack() as undo:
        if not any(isinstance(x, _PrintHandler) for x in loggers[0].handlers):
            logging.captureWarnings(True)
            undo.callback(logging.captureWarnings, False)
            undo.callback(setattr, threading, "excepthook", threading.excepthook)
            threading.excepthook = _log_thread_error
            for logger in loggers:
                logger.addHandler(handler)
                undo.callback(logger.removeHandler, handler)
        yield


class ProgressDisplay:
    def __init__(self, done: int, total: int, show_bar: bool = True) -> None:
        self._first, self._total = done + 1, total
        self._started = self._last_line = 0.0
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(),
            expand=True,
            transient=True,
            refresh_per_second=4,
            disable=not (show_bar and sys.stdout.isatty() and ranks.is_first()),
        )
        self._row = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> None:
        if not self._bar.disable:
            self._bar.start()

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, loss: float, scale: float, skipped: int) -> None:
        now = time.monotonic()
        if done == self._first:  # the first step warms up, and says nothing of the pace
            self._started, left = now, "-:--:--"
        else:
            pace = (now - self._started) / (done - self._first)
            left = str(datetime.timedelta(seconds=round(pace * (self._total - done))))
        text = (
            f"step {done}/{self._total}  loss {loss:.4g}  scale {scale:g}  skipped {skipped}  "
            f"{left} left"
        )
        self._bar.update(self._row, completed=done, description=text)
        if now - self._last_line >= _SECONDS_BETWEEN_LINES or done in (self._first, self._total):
            self._last_line = now
            log.log(logging.INFO if self._bar.disable else logging.DEBUG, text)
