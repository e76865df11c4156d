"""Copy the log, with tracebacks and Python's warnings, into a run's `run.log`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, say so once, where logging would print a traceback for each line."""
        if not isinstance(error := sys.exception(), OSError):
            return super().handleError(record)
        self.setLevel(logging.CRITICAL + 1)
        log.warning("Cannot write %s: %s. It ends here.", self.baseFilename, error.strerror)
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # already reported
            super().close()


@contextlib.contextmanager
def logging_to(path: Path, only_failures: bool = False) -> Iterator[None]:
    try:
        handler = _FileHandler(
            path, encoding="utf-8", errors="backslashreplace", delay=only_failures
        )
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    if only_failures:
        handler.addFilter(lambda record: bool(record.exc_info) or record.levelno >= logging.ERROR)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with contextlib.ExitStack() as undo:
        undo.callback(handler.close)
        for logger in (logging.getLogger("amp_zoo"), logging.getLogger("py.warnings")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
        yield
