"""`trainer.skip_broken_files`: a file that cannot be read ends the run, or is left out and counted.

Whatever reads a user's file, where the run could do without it, does so inside `skippable()`.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from amp_zoo.errors import UserError, first_few

log = logging.getLogger(__name__)

T = TypeVar("T")

HINT = "To leave such files out, set trainer.skip_broken_files=true."
_CHECKED_AT_THE_START = 2000
_SHOWN = 10  # the log file has all


@dataclasses.dataclass
class _Ledger:
    may_skip: bool = False
    reasons: dict[str, None] = dataclasses.field(default_factory=dict)  # a set, in order
    unshared: list[str] = dataclasses.field(default_factory=list)


_ledger = _Ledger()


@contextlib.contextmanager
def counted(may_skip: bool) -> Iterator[None]:
    """Around one run."""
    global _ledger
    outer, _ledger = _ledger, _Ledger(may_skip)
    try:
        yield
    finally:
        _ledger = outer


def may_skip() -> bool:
    return _ledger.may_skip


def reasons() -> list[str]:
    """Why each file was left out. Each reason names its file."""
    return list(_ledger.reasons)


def remember(earlier: Iterable[str]) -> None:
    """Count what a resumed run left out before."""
    _ledger.reasons = dict.fromkeys(earlier) | _ledger.reasons


def note(found: Iterable[str]) -> None:
    for reason in found:
        if reason not in _ledger.reasons:
            level = logging.WARNING if len(_ledger.reasons) < _SHOWN else logging.DEBUG
            log.log(level, "Left out: %s", reason)
            _ledger.reasons[reason] = None
            _ledger.unshared.append(reason)


def take_unshared() -> list[str]:
    """What the other ranks have not been told yet."""
    unshared, _ledger.unshared = _ledger.unshared, []
    return unshared


def with_hint(error: UserError) -> UserError:
    return error if HINT in str(error) else UserError(f"{str(error).rstrip('.')}. {HINT}")


@contextlib.contextmanager
def skippable() -> Iterator[None]:
    """If skipping is on, a `UserError` ends only this block."""
    try:
        yield
    except UserError as error:
        if not _ledger.may_skip:
            raise with_hint(error) from error
        note([str(error)])


def leave_out_missing(missing: Sequence[object], total: int, problem: str) -> None:
    """`problem` leads up to a name. If all are missing, it is the folder that is wrong."""
    if missing and (len(missing) == total or not _ledger.may_skip):
        error = UserError(f"{problem} {first_few(missing, 3)}.")
        raise error if len(missing) == total else with_hint(error)
    note(f"{problem} {name}." for name in missing)


def check_early(items: Sequence[T], check: Callable[[T], object]) -> None:
    """Name a broken file now, and not hours from now. Of very many, an even sample is checked."""
    if not _ledger.may_skip:
        with skippable():
            for item in items[:: 1 + len(items) // _CHECKED_AT_THE_START]:
                check(item)
