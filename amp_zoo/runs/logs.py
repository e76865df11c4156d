"""Copy the log, with tracebacks and Python's warnings, into a run's `run.log`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from amp_zoo.runs.storage import write_error
from amp_zoo.runs.terminal import PrintHandler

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


class _UsersHandlers(logging.Handler):
    """Passes on to the user's own handlers only the records that their log level asks for."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(logger.getEffectiveLevel())
        self._as_it_was = logging.Logger(logger.name)
        self._as_it_was.parent, self._as_it_was.propagate = logger.parent, logger.propagate
        theirs = [x for x in logger.handlers if not isinstance(x, PrintHandler)]
        # With no handler at all, logging would print each warning a second time.
        self._as_it_was.handlers = [*theirs, logging.NullHandler()]

    def emit(self, record: logging.LogRecord) -> None:
        self._as_it_was.handle(record)


@contextlib.contextmanager
def _all_records_to(handler: logging.Handler, logger: logging.Logger) -> Iterator[None]:
    """Lower a logger's level for `handler` and the terminal, and for no handler of the user's."""
    level, handlers, propagate = logger.level, logger.handlers, logger.propagate
    printing = [x for x in handlers if isinstance(x, PrintHandler)]
    logger.handlers, logger.propagate = [*printing, handler, _UsersHandlers(logger)], False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@contextlib.contextmanager
def logging_to(path: Path, only_failures: bool = False) -> Iterator[None]:
    """Append the log to `path` until the block ends. `only_failures` keeps errors alone."""
    try:
        handler = _FileHandler(
            path, encoding="utf-8", errors="backslashreplace", delay=only_failures
        )
    except OSError as error:
        raise write_error(f"write {path}", error) from error
    if only_failures:
        handler.addFilter(lambda record: bool(record.exc_info) or record.levelno >= logging.ERROR)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with (
        contextlib.closing(handler),
        _all_records_to(handler, logging.getLogger("amp_zoo")),
        _all_records_to(handler, logging.getLogger("py.warnings")),
    ):
        yield
