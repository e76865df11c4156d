"""Save the user's version of one path, and keep it up to date when another process writes there."""

import contextlib
import dataclasses
import os
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SAVED = ".amp_zoo_saved"  # the name of a folder of old files; each file system needs its own
_SAMPLE = 4096  # bytes


class Stamp(NamedTuple):
    """Enough about a file to tell that it has changed. A folder's content is its list of names."""

    mode: int
    inode: int
    size: int
    mtime_ns: int
    checksum: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    def is_copy_of(self, other: "Stamp | None") -> bool:
        return other is not None and self._replace(inode=other.inode) == other


@dataclasses.dataclass
class Entry:
    """A path that a script has changed.

    Attributes:
        old: What the user had there, or None for nothing.
        saved: Where that is kept, unless it is a folder.
        is_copy: Whether `saved` is a copy. Otherwise it is the old file itself.
        left: What the script has left there.
    """

    path: Path
    old: Stamp | None = None
    saved: Path | None = None
    is_copy: bool = False
    left: Stamp | None = None


def stamp_of(path: Path, size: int | None = None) -> Stamp | None:
    """Return a path's stamp, or None if nothing is there. With `size`, that of a file's start."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    if os.path.realpath(path.parent) != str(path.parent):  # its folder has become a link
        return None
    if stat.S_ISDIR(status.st_mode):
        return Stamp(status.st_mode, 0, 0, 0, 0)  # its content has entries of its own
    size = status.st_size if size is None else size
    checksum = zlib.crc32(_sample(path, size)) if stat.S_ISREG(status.st_mode) else 0
    return Stamp(status.st_mode, status.st_ino, size, status.st_mtime_ns, checksum)


def folder_stamp(path: Path) -> Stamp:
    """Return a folder's stamp with its time, and with the checksum of its names."""
    status, names = path.lstat(), []
    with contextlib.suppress(PermissionError):
        names = sorted(x for x in os.listdir(bytes(path)) if x != SAVED.encode())  # noqa: PTH208
    return Stamp(status.st_mode, 0, 0, status.st_mtime_ns, zlib.crc32(b"/".join(names)))


def _sample(path: Path, size: int) -> bytes:
    """Return both ends of a file's first `size` bytes."""
    try:
        with path.open("rb", buffering=0) as file:
            length = min(size, _SAMPLE)
            return file.read(length) + os.pread(file.fileno(), length, size - length)
    except (FileNotFoundError, PermissionError):
        return b""


def is_text(path: Path, size: int) -> bool:
    return b"\0" not in _sample(path, size)


def walk(path: Path) -> Iterator[Path]:
    """Yield all that is below a folder, each folder before its content, and follow no link."""
    if path.is_symlink():
        return
    for folder, folders, files in os.walk(path):
        folders[:] = [x for x in folders if x != SAVED]
        yield from (Path(folder, x) for x in folders + files)


def set_aside(path: Path, home: Path, as_copy: bool = False) -> Entry:
    """Save what is at `path` now, and return its entry."""
    now = stamp_of(path)
    if now is None:
        return Entry(path)
    if now.is_folder:
        return Entry(path, folder_stamp(path), left=now)
    # Without the right to write to its folder, a file can only be put back by its content.
    if not as_copy and os.access(path.parent, os.W_OK):
        for folder in _on_the_same_file_system(path, home):
            with contextlib.suppress(OSError):
                saved = new_name(path, folder)
                os.link(path, saved, follow_symlinks=False)
                return Entry(path, now, saved, left=now)
    saved = new_name(path, home)
    copy(path, saved)
    return Entry(path, now, saved, is_copy=True, left=now)


def _on_the_same_file_system(path: Path, home: Path) -> list[Path]:
    """Return where a hard link might be kept. The higher, the less a script's `rm` reaches it."""
    device = path.lstat().st_dev
    folders = [home, *reversed(path.parents)]
    return [x for x in folders if x.stat().st_dev == device and os.access(x, os.W_OK)]


def new_name(path: Path, folder: Path) -> Path:
    """Name a saved file so that a person recognises it, and `*.pt` does not match it."""
    (folder / SAVED).mkdir(mode=0o700, exist_ok=True)
    readable = os.fsdecode(bytes(path).replace(b"/", b"%")[-200:]).encode(errors="ignore").decode()
    return folder / SAVED / f"{readable}.{uuid.uuid4().hex[:12]}"


def copy(source: Path, target: Path) -> None:
    """Copy a file or a link with its mode and times. Leave no half of it if the disk is full."""
    try:
        shutil.copy2(source, target, follow_symlinks=False)
    except OSError:
        target.unlink(missing_ok=True)
        raise


def partial_copy_of(path: Path) -> Path:
    return path.with_name(f".amp_zoo_{zlib.crc32(bytes(path)):x}")


def give_the_script_a_copy(entry: Entry, is_empty: bool, source: Path | None = None) -> None:
    """Put a copy in a file's place, so that writing does not reach the file's other names."""
    partial = partial_copy_of(entry.path)
    if is_empty and os.access(entry.path, os.W_OK):  # or else the script's `open` will fail
        partial.touch()
        shutil.copystat(entry.path, partial)
    else:
        copy(source or entry.path, partial)
    entry.left = stamp_of(partial)
    partial.replace(entry.path)


def has_grown(entry: Entry, now: Stamp) -> bool:
    """Return whether a file is as the script left it, with more lines after that."""
    left = entry.left
    if not (left and now.is_file and now.inode == left.inode and now.size > left.size):
        return False
    start = stamp_of(entry.path, left.size)
    is_same_start = start is not None and start.checksum == left.checksum
    # Any file is an empty one with more after it, but a checkpoint is not appended to.
    return is_same_start and (left.size > 0 or is_text(entry.path, now.size))


def keep_appended(entry: Entry, home: Path, end: int) -> None:
    """Add to the saved file what another process has appended to the script's, up to `end`."""
    assert entry.left is not None
    if entry.saved is None:
        entry.saved, entry.is_copy = new_name(entry.path, home), True
        entry.saved.touch(stat.S_IMODE(entry.left.mode))
    with entry.path.open("rb") as file, entry.saved.open("ab") as saved:
        file.seek(entry.left.size)
        saved.write(file.read(end - entry.left.size))
    entry.old = stamp_of(entry.saved)
    entry.left = stamp_of(entry.path, end)
