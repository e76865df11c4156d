"""Begin and finish a check's protection of files, and finish that of checks that were killed."""

import contextlib
import dataclasses
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from amp_zoo.check.runner.files.log import Log
from amp_zoo.check.runner.files.protect import Protection
from amp_zoo.check.runner.files.restore import Restoration
from amp_zoo.check.runner.files.versions import SAVED, walk
from amp_zoo.errors import UserError

# A runner holds a lock on this file of its folder as long as it lives, and touches it often.
_ALIVE = "alive"
_SECONDS_TO_DIE = 0.5  # from the last touch until the script of a killed runner is surely gone


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The folder of what the script wrote, if it wrote anything, and what the user must know."""

    files: Path | None
    notes: list[str]
    failures: list[str]


def homes() -> list[Path]:
    """Return the folders that can hold the undo log, the best first. Both outlive a reboot."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return [
        Path(state, "amp_zoo/check").resolve(),
        Path(f"/var/tmp/amp_zoo-{os.getuid()}").resolve(),
    ]


class ProtectedCheck:
    """The protection of one check. Under torchrun, the runners of all ranks have one name.

    Raises:
        UserError: There is no folder for the undo log.
    """

    def __init__(self, name: str, scratch: Path) -> None:
        working_folder = Path.cwd()
        errors = []
        # Inside the working folder, a search for checkpoints would find what the script wrote.
        for home in sorted(homes(), key=lambda x: x.is_relative_to(working_folder)):
            try:
                home.mkdir(mode=0o700, parents=True, exist_ok=True)
                if home.stat().st_uid != os.getuid():
                    raise PermissionError("it is another user's")
                log = Log(home, name)
                with log.transaction():
                    (home / name).mkdir(exist_ok=True)
                    self.alive_file = home / name / _ALIVE
                    self._alive = self.alive_file.open("a+")
                    fcntl.flock(self._alive, fcntl.LOCK_SH)
                    log.add_check(working_folder)
            except (OSError, sqlite3.Error) as error:
                errors.append(f"{home} ({error})")
            else:
                self.protection = Protection(log, working_folder, scratch)
                return
        raise UserError(
            f"Your files cannot be set aside in {' or '.join(errors)}. Set XDG_STATE_HOME to a "
            "folder that you can write to, or pass --write to let the script change them."
        )

    def show_life(self) -> None:
        os.utime(self._alive.fileno())

    def finish(self) -> Outcome:
        """Put the user's files back."""
        outcome = _finish(self.protection, killed_at=None)
        self._alive.close()
        self.protection.log.close()
        return outcome


def finish_killed_checks() -> list[str]:
    """Put back the files of each check whose runner is dead, and return what that failed for."""
    failures = []
    for log in _logs():
        with log.transaction():
            checks = log.unfinished_checks()
        for name, working_folder in checks.items():
            with _if_dead(log.home / name) as last_seen:
                if last_seen is None:
                    continue
                with contextlib.closing(Log(log.home, name)) as own:
                    killed_at = last_seen + _SECONDS_TO_DIE
                    failures += _finish(Protection(own, working_folder), killed_at).failures
    return failures


def take_messages() -> list[str]:
    """Return what there is to say about killed checks in this working folder, once."""
    messages = []
    for log in _logs():
        with log.transaction():
            messages += log.take_messages(Path.cwd())
    return messages


def _logs() -> Iterator[Log]:
    for home in homes():
        if os.access(home / "undo.log", os.W_OK) and home.stat().st_uid == os.getuid():
            with contextlib.closing(Log(home, "")) as log:
                yield log


@contextlib.contextmanager
def _if_dead(folder: Path) -> Iterator[float | None]:
    """Yield when a check's runner was last seen, or None if it lives."""
    folder.mkdir(exist_ok=True)
    with (folder / _ALIVE).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            yield os.fstat(file.fileno()).st_mtime


def _finish(protection: Protection, killed_at: float | None) -> Outcome:
    log, restoration = protection.log, Restoration(protection)
    try:
        restoration.run(killed_at)
    except (OSError, sqlite3.Error) as error:
        restoration.failures.append(
            f"Putting files back failed: {error}. Yours are in the folders called {SAVED}, as in "
            f"{log.home}, and the next check tries again."
        )
    protection.drop_unchanged_databases()
    folder = protection.folder / "files"
    files = folder if any(not x.is_dir() for x in walk(folder)) else None
    message = None
    if killed_at and (restoration.count or protection.notes):
        message = "An earlier check was killed, and the files that it changed have been put back."
        message += f" What its script wrote is in {files}." * bool(files)
        message = " ".join([message, *protection.notes])
    if restoration.failures:  # the next check tries again
        return Outcome(files, protection.notes, restoration.failures)
    with log.transaction():
        if log.name in log.unfinished_checks():
            log.finish_check(message)
        (protection.folder / _ALIVE).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it has files
            protection.folder.rmdir()
    return Outcome(files, protection.notes, [])
