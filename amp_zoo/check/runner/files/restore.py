"""Put the user's files back, and move what the script wrote into the check's folder."""

import contextlib
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from amp_zoo.check.runner.files import versions
from amp_zoo.check.runner.files.protect import Protection, free_name, is_the_saved_file
from amp_zoo.check.runner.files.versions import SAVED, Entry, stamp_of
from amp_zoo.errors import first_few


class Restoration:
    """Undoes one check's changes. All of its processes must have ended.

    Attributes:
        count: The files and folders that had been changed.
        failures: A sentence for each that could not be put back. Its entry stays in the log.
    """

    def __init__(self, protection: Protection) -> None:
        self._protection, self._log = protection, protection.log
        self.count = 0
        self.failures: list[str] = []
        self._failed: set[Path] = set()
        self._old_files: set[int] = set()  # their inodes

    def run(self, killed_at: float | None) -> None:
        """Put all back. If the check was killed, no change after `killed_at` is its own."""
        with self._log.transaction():
            for entry in self._log.own_entries():
                self._try(self._open_folder, entry)
            for change in self._log.take_changes():
                self._protection.note_what_is_left(change, killed_at or float("inf"))
        with self._log.transaction():
            entries = self._entries_to_undo(was_killed=killed_at is not None)
            self._old_files = {x.old.inode for x in entries if x.old and not x.is_copy}
            for entry in reversed(entries):
                self._try(self._clear_place, entry)
            for entry in entries:
                self._try(self._put_back, entry)
            for folder in {x.saved.parent for x in entries if x.saved} | {self._log.home / SAVED}:
                with contextlib.suppress(OSError):  # another check has files in it
                    folder.rmdir()
            for entry in reversed(entries):
                self._try(self._restore_folder, entry)
            for entry in entries:
                if entry.path not in self._failed:
                    self._log.remove(entry.path)

    def _entries_to_undo(self, was_killed: bool) -> list[Entry]:
        """Return the entries that no other check still needs. The last one undoes the rest."""
        entries, shared, checks = [], [], self._log.unfinished_checks()
        for entry in self._log.own_entries():
            is_folder = entry.left is not None and entry.left.is_folder
            if entry.old is None and is_folder and not was_killed:
                # A check of the same project may have seen this folder, and count on it.
                for name, folder in checks.items():
                    if folder == self._protection.working_folder:
                        self._log.put(entry, owner=name)
            if not self._log.is_shared(entry.path):
                keep = functools.partial(
                    self._protection.keep_work_of_others, was_killed=was_killed
                )
                self._try(keep, entry)
                entries.append(self._log.entry(entry.path) or entry)
            elif not is_folder:
                shared.append(entry.path)
        if shared:
            self._protection.notes.append(
                f"Another check is also changing {first_few(shared)}. It will put them back."
            )
        return entries

    def _try(self, step: Callable[[Entry], object], entry: Entry) -> None:
        if entry.path in self._failed:
            return
        try:
            step(entry)
        except OSError as error:
            self._failed.add(entry.path)
            where = f" Your version is {entry.saved}." if entry.saved else ""
            self.failures.append(f"{entry.path} could not be put back: {error}.{where}")

    def _open_folder(self, entry: Entry) -> None:
        """Take back the rights to a folder that the script has made read-only."""
        left = entry.left
        if left is None or not left.is_folder or left.mode & stat.S_IRWXU == stat.S_IRWXU:
            return
        if (entry.old is None or entry.old.mode != left.mode) and stamp_of(entry.path) == left:
            entry.path.chmod(stat.S_IMODE(left.mode) | stat.S_IRWXU)
            entry.left = stamp_of(entry.path)
            self._log.put(entry)

    def _clear_place(self, entry: Entry) -> None:
        """Take away what the script has left, but for a file that the saved one will replace."""
        path = entry.path
        if entry.left and entry.left.is_file:
            with contextlib.suppress(OSError):  # there is one only if the runner died as it copied
                versions.partial_copy_of(path).unlink()
        now = stamp_of(path)
        if now is None or now == entry.old or is_the_saved_file(entry):
            return
        if now.is_folder:
            if not (entry.old and entry.old.is_folder):
                self._remove_folder(entry)
            return
        if entry.saved and not os.path.lexists(entry.saved):
            if now.is_copy_of(entry.old):  # an interrupted run has put it back
                return
            raise FileNotFoundError(f"{entry.saved} is missing")
        self.count += 1
        is_moved = now.inode in self._old_files and path.lstat().st_nlink > 1
        if (now.is_file or stat.S_ISLNK(now.mode)) and not (is_moved or now.is_copy_of(entry.old)):
            self._keep_for_the_user(entry)
        if entry.saved is None:
            path.unlink()

    def _keep_for_the_user(self, entry: Entry) -> None:
        try:
            place = free_name(self._protection.place_of(entry.path))
            is_free = entry.path.lstat().st_nlink == 1 and not entry.is_copy
            if is_free and not self._is_open_elsewhere(entry):
                with contextlib.suppress(OSError):  # it is on another file system
                    os.link(entry.path, place, follow_symlinks=False)
                    return
            versions.copy(entry.path, place)
        except OSError as error:  # the user's own file matters more
            text = f"What the script wrote to {entry.path} could not be kept: {error}."
            self._protection.notes.append(text)

    def _remove_folder(self, entry: Entry) -> None:
        shutil.rmtree(entry.path / "__pycache__", ignore_errors=True)
        if not any(entry.path.iterdir()):
            entry.path.rmdir()
            self.count += 1
        elif entry.saved:
            raise FileExistsError("a folder with other files is in its place")
        elif others := self._protection.not_the_scripts(entry.path):
            self._protection.notes.append(
                f"The script made {entry.path}, which stays, as it was not seen to write "
                f"{first_few([x.name for x in others])} there."
            )

    def _put_back(self, entry: Entry) -> None:
        path, saved, now = entry.path, entry.saved, stamp_of(entry.path)
        if entry.old and entry.old.is_folder and now is None and entry.left is None:
            path.mkdir(parents=True)
            self.count += 1
        if saved is None or (now and not os.path.lexists(saved)):
            return
        if now == entry.old or is_the_saved_file(entry):
            saved.unlink()
            return
        self.count += now is None
        if now and now.is_file and versions.has_grown(entry, now):  # in these last moments
            versions.keep_appended(entry, self._log.home, now.size)
        path.parent.mkdir(parents=True, exist_ok=True)
        is_plain = now is not None and now.is_file and not saved.is_symlink()
        if is_plain and (entry.is_copy or self._is_open_elsewhere(entry)):
            shutil.copy2(saved, path)  # into the same file, for its other names and its users
            saved.unlink()
        elif entry.is_copy:
            versions.copy(saved, versions.partial_copy_of(path))
            versions.partial_copy_of(path).replace(path)
            saved.unlink()
        else:
            saved.replace(path)

    def _restore_folder(self, entry: Entry) -> None:
        old, now = entry.old, stamp_of(entry.path)
        if not (old and old.is_folder and now and now.is_folder):
            return
        if now.mode != old.mode:
            entry.path.chmod(stat.S_IMODE(old.mode))
        # Scripts resume from the newest folder. Its time stays if another process changed it.
        if versions.folder_stamp(entry.path).checksum == old.checksum:
            with contextlib.suppress(PermissionError):  # it is another user's, like /tmp
                os.utime(entry.path, ns=(entry.path.stat().st_atime_ns, old.mtime_ns))

    def _is_open_elsewhere(self, entry: Entry) -> bool:
        """Return whether a job that began during the check is writing to the script's file."""
        is_file = entry.left is not None and entry.left.is_file
        return (
            is_file
            and entry.saved is not None
            and _identity(entry.path) in self._files_being_written
        )

    @functools.cached_property
    def _files_being_written(self) -> set[tuple[int, int]]:
        files = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                for file in process.open_files():
                    if sys.platform != "linux":
                        files.add(_identity(Path(file.path)))
                    elif file.mode != "r":  # its path may be the one that it had before
                        files.add(_identity(Path(f"/proc/{process.pid}/fd/{file.fd}")))
        return files


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
