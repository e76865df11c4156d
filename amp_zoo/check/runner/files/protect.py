"""Set the user's files aside before the script changes them, and note what it leaves."""

import errno
import itertools
import os
import shutil
import stat
import uuid
from pathlib import Path

from amp_zoo.check.runner.files import versions
from amp_zoo.check.runner.files.log import Log, RunningChange
from amp_zoo.check.runner.files.versions import SAVED, Entry, Stamp, stamp_of, walk
from amp_zoo.check.runner.inside.changes import Change

SQLITE_SUFFIXES = ("", "-wal", "-journal", "-shm")
_NO_FILES = ("/proc/", "/sys/")


class Protection:
    """Answers the requests of the script's processes for one check.

    Args:
        log: The undo log.
        working_folder: The folder in which the check was started.
        scratch: The runner's temporary folder, which needs no protection.
    """

    def __init__(self, log: Log, working_folder: Path, scratch: Path | None = None) -> None:
        self.log, self.working_folder, self._scratch = log, working_folder, scratch
        self.folder = log.home / log.name
        self.notes: list[str] = []
        self._downloads: set[Path] = set()
        self._database_copies: dict[Path, Stamp | None] = {}
        self._output = {(x.st_dev, x.st_ino) for x in map(_status_of_stream, (1, 2)) if x}

    def place_of(self, path: Path, room: str = "files") -> Path:
        """Return where a path goes in the check's own folder."""
        if path.is_relative_to(self.working_folder):
            return self.folder / room / path.relative_to(self.working_folder)
        return self.folder / room / "_outside" / path.relative_to("/")

    def begin(self, changes: list[Change], is_move: bool = False) -> str | None:
        """Set aside all that the changes touch. Return a ticket for `end`, or None if nothing is.

        Raises:
            OSError: A file could not be set aside, so the script must not change it.
        """
        ticket, copies = uuid.uuid4().hex, []
        if is_move and Path(changes[0].path) in self._downloads and not _is_file(changes[1].path):
            changes = [changes[0], changes[1]._replace(new_files_stay=True)]
        try:
            with self.log.transaction():
                changes = [x for x in changes if self._needs_protection(x)]
                for change in changes:
                    copies += [(x, change.how) for x in self._set_aside(change)]
                for change in changes:
                    running = RunningChange(ticket, Path(change.path), change.is_tree, False)
                    self.log.add_change(running)
                if is_move and len(changes) == 2:
                    self._follow_open_files(Path(changes[0].path), Path(changes[1].path))
            # Only now that the log is on the disk may a file's place be touched.
            if copies:
                with self.log.transaction():
                    for path, how in copies:
                        self._unshare(path, how)
        except OSError:
            self.end(ticket)
            raise
        return ticket if changes else None

    def begin_write(self, path: Path, inode: int) -> str | None:
        """Begin a write to a file that the script has open, unless another has taken its place."""
        with self.log.transaction():
            entry, now = self.log.entry(path), stamp_of(path)
            if entry is None or now is None or now.inode != inode:
                return None
            self.keep_work_of_others(entry)
            self.log.add_change(RunningChange(ticket := uuid.uuid4().hex, path, False, False))
        return ticket

    def end(self, ticket: str, is_open: bool = False, span: tuple[int, int] | None = None) -> None:
        """Note what a change has left.

        Args:
            ticket: From `begin`.
            is_open: Whether the script keeps the file open, so that `end` will be called again.
            span: The bytes that it wrote, if known. Others may have appended at the same time.
        """
        with self.log.transaction():
            for change in self.log.take_changes(ticket):
                if span is None:
                    self.note_what_is_left(change)
                else:
                    self._note_write(change.path, *span)
                if is_open:
                    self.log.add_change(change._replace(is_open=True))

    def database(self, change: Change, only_reads: bool) -> str:
        """Return the file to which the script should connect for an SQLite database.

        SQLite refuses to write to a file that was moved. So the user's database stays in its place
        for any job that has it open, and the script gets a copy.
        """
        path = Path(change.path)
        private = self.place_of(path)
        with self.log.transaction():
            entry = self.log.entry(path)
            is_untouched = entry is None or is_the_saved_file(entry)
            is_users = path.is_file() and is_untouched and not self.log.changes_to(path)
            if is_users and not (only_reads or private.exists()) and self._needs_protection(change):
                private.parent.mkdir(parents=True, exist_ok=True)
                for suffix in SQLITE_SUFFIXES[2::-1]:  # the database last, as it marks success
                    if _is_file(f"{path}{suffix}"):
                        versions.copy(Path(f"{path}{suffix}"), Path(f"{private}{suffix}"))
                self._database_copies[private] = stamp_of(private)
        if is_users:
            return str(private if private.exists() else path)
        if not only_reads:
            self.begin([change._replace(path=f"{path}{x}") for x in SQLITE_SUFFIXES])
        return str(path)

    def drop_unchanged_databases(self) -> None:
        """Remove the copies that the script has only read."""
        for path, stamp in self._database_copies.items():
            if stamp_of(path) == stamp and not Path(f"{path}-wal").exists():
                path.unlink(missing_ok=True)

    def note_what_is_left(self, change: RunningChange, until: float = float("inf")) -> None:
        """Take what is at a change's paths for the script's work, unless newer than `until`."""
        paths = {change.path}
        if change.is_tree:
            paths |= {*walk(change.path), *(x.path for x in self.log.entries_below(change.path))}
        for path in paths - self._downloads:
            entry, now = self.log.entry(path) or Entry(path), stamp_of(path)
            if now and change.is_open and _is_replaced(entry, now):
                continue
            if now is None or _changed_at(path) <= until:
                entry.left = now
                self.log.put(entry)

    def keep_work_of_others(self, entry: Entry, was_killed: bool = False) -> Entry:
        """If another process has changed a path since the script did, save that as the user's."""
        path, now = entry.path, stamp_of(entry.path)
        if now is None or now == entry.left or is_the_saved_file(entry):
            return entry
        running = self.log.changes_to(path)
        if running and not (all(x.is_open for x in running) and _is_replaced(entry, now)):
            return entry
        if now.is_folder and entry.left and entry.left.is_folder:  # only its mode differs
            entry.old, entry.left = entry.old and entry.old._replace(mode=now.mode), now
        # A job that is run again can write the same first lines as the script did.
        elif versions.has_grown(entry, now) and (not was_killed or _starts_as_saved(entry)):
            versions.keep_appended(entry, self.log.home, now.size)
        else:
            self._retire(entry)
            # The script may still have this very log open, and must not write to the saved file.
            is_log = not _is_replaced(entry, now) and versions.is_text(path, now.size * now.is_file)
            entry = versions.set_aside(path, self.log.home, as_copy=is_log and now.is_file)
        self.log.put(entry)
        return entry

    def not_the_scripts(self, folder: Path) -> list[Path]:
        """Return what is in a folder that the script has neither written nor downloaded."""
        return [x for x in folder.iterdir() if x not in self._downloads and not self.log.entry(x)]

    def _retire(self, entry: Entry) -> None:
        """Keep a saved file that another process has since replaced with a newer one."""
        if entry.saved and os.path.lexists(entry.saved):
            place = free_name(self.place_of(entry.path, "replaced"))
            shutil.move(entry.saved, place)
            self.notes.append(
                f"Another process wrote {entry.path} during the check, and its version stays. "
                f"The one before it is {place}."
            )

    def _needs_protection(self, change: Change) -> bool:
        path = Path(change.path)
        if SAVED in path.parts or (change.how == "remove" and self.log.home.is_relative_to(path)):
            raise OSError(errno.EPERM, "it holds the files that the check has set aside", str(path))
        is_ours = any(x and path.is_relative_to(x) for x in (self.log.home, self._scratch))
        if is_ours or change.path.startswith(_NO_FILES) or path in self._downloads:
            return False
        try:
            status = path.lstat()
        except OSError as error:
            if change.new_files_stay and error.errno == errno.ENOENT and not self.log.entry(path):
                self._downloads.add(path)
                return False
            return error.errno == errno.ENOENT  # any other error will stop the script's call too
        if change.how == "create":
            return self.log.entry(path) is not None and not change.is_tree
        if change.how == "remove":
            return True
        # A lock only works as long as all processes see the same file.
        is_lock = path.suffix == ".lock" and status.st_size == 0
        is_output = (status.st_dev, status.st_ino) in self._output
        is_device = not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
        return not (is_lock or is_output or is_device)

    def _set_aside(self, change: Change) -> list[Path]:
        """Save a change's paths, and return the files that the script may write to."""
        root, files = Path(change.path), []
        for folder in root.parents:  # for its time, and in case another check has made it
            entry = self.log.entry(folder)
            if entry is None and folder == root.parent and folder.is_dir():
                entry = self._new_entry(folder)
            if entry:
                self.log.put(entry)
        for path in [root, *(walk(root) if change.is_tree else ())]:
            self._downloads.discard(path)
            entry = self.log.entry(path)
            if entry is None:
                entry = self._new_entry(path)
            self.log.put(entry)
            self.keep_work_of_others(entry)
            if change.how not in ("create", "remove") or self.place_of(path).is_file():
                files += [path] * _is_file(path)
        return files

    def _new_entry(self, path: Path) -> Entry:
        if any(x.is_tree for x in self.log.changes_to(path)):  # a running command has made it
            return Entry(path, left=stamp_of(path))
        return versions.set_aside(path, self.log.home)

    def _unshare(self, path: Path, how: str) -> None:
        entry, database = self.log.entry(path), self.place_of(path)
        if entry is None or entry.is_copy or not _is_file(path) or path.stat().st_nlink == 1:
            return
        source = database if database.is_file() and is_the_saved_file(entry) else None
        versions.give_the_script_a_copy(entry, is_empty=how == "overwrite", source=source)
        self.log.put(entry)
        if source:
            source.unlink()

    def _follow_open_files(self, source: Path, target: Path) -> None:
        for change in self.log.changes_to(source):
            if change.is_open and change.path == source:
                self.log.add_change(change._replace(path=target))

    def _note_write(self, path: Path, start: int, end: int) -> None:
        entry = self.log.entry(path)
        if entry is None:
            return
        if entry.left and start > entry.left.size and not self.log.changes_to(path):
            versions.keep_appended(entry, self.log.home, start)
        entry.left = stamp_of(path, max(end, entry.left.size if entry.left else 0))
        self.log.put(entry)


def is_the_saved_file(entry: Entry) -> bool:
    """Return whether the user's own file is in its place, so that any change is the user's."""
    try:
        return entry.saved is not None and os.path.samestat(entry.path.lstat(), entry.saved.lstat())
    except OSError:
        return False


def free_name(path: Path) -> Path:
    """Make a path's folder, and return the path, with a number if it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (path.with_name(f"{path.name}.{x}") if x else path for x in itertools.count())
    return next(x for x in names if not os.path.lexists(x))


def _is_replaced(entry: Entry, now: Stamp) -> bool:
    return entry.left is not None and now.inode != entry.left.inode


def _starts_as_saved(entry: Entry) -> bool:
    if entry.old is None:
        return False
    start = stamp_of(entry.path, entry.old.size)
    return start is not None and start.checksum == entry.old.checksum


def _is_file(path: str | Path) -> bool:
    return Path(path).is_file() and not Path(path).is_symlink()


def _changed_at(path: Path) -> float:
    try:
        return path.lstat().st_ctime
    except FileNotFoundError:
        return 0


def _status_of_stream(descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(descriptor)
    except OSError:
        return None
