"""Print messages and the log to the terminal, from the main rank."""

import contextlib
import logging
import os
import shlex
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from amp_zoo.distributed import ranks

log = logging.getLogger(__name__)


def say(text: str, is_problem: bool = False) -> None:
    """Print a line on the main rank, or a problem to stderr on any rank."""
    if not (is_problem or ranks.is_main()):
        return
    # Looked up each time, because a live progress bar swaps the stream to print above itself.
    stream = sys.stderr if is_problem else sys.stdout
    try:
        print(text, file=stream, flush=True)
    except UnicodeEncodeError:  # a user's path or class name, in an ASCII locale
        say(text.encode("ascii", "backslashreplace").decode(), is_problem)
    except BrokenPipeError:  # `| head` must not end a run
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def short_path(path: Path) -> str:
    """Return a path as the user would type it: relative if it is below here, and quoted."""
    path = path.absolute()
    is_below = path.is_relative_to(Path.cwd())
    return shlex.quote(str(path.relative_to(Path.cwd()) if is_below else path))


def python_command() -> str:
    """Return this interpreter as a shell finds it, whether or not its environment is activated."""
    path = short_path(Path(sys.executable))
    return path if "/" in path else f"./{path}"


class PrintHandler(logging.Handler):
    """Prints log records with `say`, and labels warnings and errors."""

    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        where = "" if ranks.is_main() else f" on rank {ranks.rank()}"
        label = f"{record.levelname.capitalize()}{where}: " if is_problem else ""
        say(label + record.getMessage().rstrip(), is_problem)


def _log_thread_error(event: threading.ExceptHookArgs) -> None:
    """Report a thread's error in one line. A full disk ends TensorBoard's writer that way."""
    log.debug("Traceback of the thread:", exc_info=event.exc_value)
    log.warning("A background thread stopped: %s", event.exc_value)


@contextlib.contextmanager
def printing_log() -> Iterator[None]:
    """Print amp_zoo's log and Python's warnings until the block ends. Blocks can be nested."""
    handler = PrintHandler(logging.INFO if ranks.is_main() else logging.ERROR)
    loggers = logging.getLogger("amp_zoo"), logging.getLogger("py.warnings")
    with contextlib.ExitStack() as undo:
        if not any(isinstance(x, PrintHandler) for x in loggers[0].handlers):
            show_warning = warnings.showwarning
            logging.captureWarnings(True)
            if warnings.showwarning is not show_warning:  # else the user captures them already
                undo.callback(logging.captureWarnings, False)
            undo.callback(setattr, threading, "excepthook", threading.excepthook)
            threading.excepthook = _log_thread_error
            for logger in loggers:
                logger.addHandler(handler)
                undo.callback(logger.removeHandler, handler)
        yield
