"""`trainer.skip_broken_files`: an unreadable file ends the run, or is left out and counted."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from amp_zoo.errors import UserError, first_few

log = logging.getLogger(__name__)

T = TypeVar("T")

HINT = "To leave such files out, set trainer.skip_broken_files=true."
CHECKED_AT_THE_START = 2000
_SHOWN = 10  # the log file has all


class BrokenFiles:
    """One run's rule for unreadable files, and the list of those that it has left out.

    The trainer hands it to the task as `task.broken_file_log`, and the task to its readers.
    """

    def __init__(self, may_skip: bool = False) -> None:
        self.may_skip = may_skip
        self._reasons: dict[str, None] = {}  # a set that keeps its order
        self._unshared: list[str] = []

    @property
    def reasons(self) -> list[str]:
        """Why each file was left out. Each reason names its file."""
        return list(self._reasons)

    def record(self, reasons: Iterable[str]) -> None:
        """Count and log files that were left out. Each counts once."""
        for reason in reasons:
            if reason not in self._reasons:
                level = logging.WARNING if len(self._reasons) < _SHOWN else logging.DEBUG
                log.log(level, "Left out: %s", reason)
                self._reasons[reason] = None
                self._unshared.append(reason)

    def restore(self, earlier: Iterable[str]) -> None:
        """Count, without logging them again, the files that a resumed run left out before."""
        self._reasons = dict.fromkeys(earlier) | self._reasons

    def take_unshared(self) -> list[str]:
        """Return the reasons that the other ranks have not been told yet."""
        unshared, self._unshared = self._unshared, []
        return unshared

    @contextlib.contextmanager
    def skippable(self) -> Iterator[None]:
        """Read a file that the run can do without. With `may_skip`, an error is only counted."""
        try:
            yield
        except UserError as error:
            if not self.may_skip:
                raise with_hint(str(error)) from error
            self.record([str(error)])

    def leave_out_missing(self, missing: Sequence[object], total: int, problem: str) -> None:
        """Raise for `missing` files, or with `may_skip`, count them as left out.

        `problem` is the text before their names. If all `total` are missing, the folder is wrong,
        and that is always an error.
        """
        message = f"{problem} {first_few(missing, 3)}."
        if missing and len(missing) == total:
            raise UserError(message)
        if missing and not self.may_skip:
            raise with_hint(message)
        self.record(f"{problem} {name}." for name in missing)

    def checking_early(self) -> contextlib.AbstractContextManager[None]:
        """Check a file now, so that a broken one does not stop the run hours from now.

        With `may_skip` an error is ignored here: the file is counted when it is needed.
        """
        return contextlib.suppress(UserError) if self.may_skip else self.skippable()


def checked_at_the_start(items: Sequence[T]) -> Sequence[T]:
    """Return the items to check early: all, or of very many, an evenly spaced sample."""
    return items[:: 1 + (len(items) - 1) // CHECKED_AT_THE_START] if items else items


def with_hint(message: str) -> UserError:
    """Return an error with this message, which also says how to skip such files."""
    return UserError(message if HINT in message else f"{message.rstrip('.')}. {HINT}")
