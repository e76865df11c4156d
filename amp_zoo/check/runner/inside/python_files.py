"""Protect files from Python's own calls. shutil, pathlib, NumPy and the rest are built on these."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
from pathlib import Path
from typing import Any

from amp_zoo.check.runner.inside import changes, link
from amp_zoo.check.runner.inside.changes import Change, How, change_of, changing
from amp_zoo.check.runner.inside.hooks import argument, wrap

# The position and the name of the path that each function of `os` changes, and how.
_FUNCTIONS: dict[str, tuple[int, str, How]] = {
    **dict.fromkeys(("remove", "unlink", "rmdir"), (0, "path", "remove")),
    **dict.fromkeys(("mkfifo", "mknod"), (0, "path", "create")),
    **dict.fromkeys(("link", "symlink"), (1, "dst", "create")),
    **dict.fromkeys(("truncate", "utime"), (0, "path", "edit")),
    **dict.fromkeys(("chmod", "chown", "setxattr", "removexattr"), (0, "path", "edit")),
}
_LONGEST_LOG = 2**22  # bytes; beyond that a file is bulk data, and a request per write too slow


def install() -> None:
    for name, (position, keyword, how) in _FUNCTIONS.items():
        wrap(f"os:{name}", functools.partial(_change, position, keyword, how))
    wrap("os:mkdir", _mkdir)
    wrap("os:rename", _rename)
    wrap("os:replace", _rename)
    wrap("os:open", _os_open)
    wrap("io:FileIO.__init__", _file_io)
    wrap("io:open", _open)
    builtins.open = io.open


def _change(position: int, name: str, how: How, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = argument(args, kwargs, position, name)
    if how == "edit" and kwargs.get("follow_symlinks") is False and Path(path).is_symlink():
        how = "remove"  # the link itself is meant
    with changing(change_of(path, how, dir_fd=kwargs.get("dst_dir_fd", kwargs.get("dir_fd")))):
        return stock(*args, **kwargs)


def _mkdir(stock: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    # This is tempfile's mode. All that ever appears in such a folder is the script's.
    is_private = mode == 0o700
    ticket = changes.begin(change_of(path, "create", is_private, dir_fd))
    try:
        stock(path, mode, dir_fd=dir_fd)
    except OSError:
        is_private = False
        raise
    finally:
        if not is_private:
            changes.end(ticket)


def _rename(stock: Any, src: Any, dst: Any, **folders: int | None) -> None:
    source = change_of(src, "remove", True, folders.get("src_dir_fd"))
    target = change_of(dst, "remove", True, folders.get("dst_dir_fd"))
    with changing(source, target, is_move=True):
        stock(src, dst, **folders)


def _os_open(stock: Any, path: Any, flags: int, mode: int = 0o777, **kwargs: Any) -> int:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return stock(path, flags, mode, **kwargs)
    how: How = "create" if flags & os.O_EXCL else "overwrite" if flags & os.O_TRUNC else "edit"
    change = change_of(path, how, dir_fd=kwargs.get("dir_fd"))
    ticket = changes.begin(change)
    try:
        return stock(path, flags, mode, **kwargs)
    finally:
        changes.end(ticket, change and change.path)


def _opening(file: Any, mode: Any, opener: Any) -> Change | None:
    """Return the change that opening a file makes. A descriptor or an opener has had `os.open`."""
    if not isinstance(mode, str) or not set(mode) & set("wax+") or isinstance(file, int) or opener:
        return None
    return change_of(file, "create" if "x" in mode else "overwrite" if "w" in mode else "edit")


def _file_io(stock: Any, self: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    change = _opening(file, mode, argument(args, kwargs, 1, "opener"))
    ticket = changes.begin(change)
    try:
        stock(self, file, mode, *args, **kwargs)
    finally:
        changes.end(ticket, change and change.path)


def _open(stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    change = _opening(file, mode, argument(args, kwargs, 5, "opener"))
    if change is None or (ticket := changes.begin(change)) is None:
        return stock(file, mode, *args, **kwargs)
    try:
        opened = stock(file, mode, *args, **kwargs)
    except BaseException:
        changes.end(ticket)
        raise
    buffer = getattr(opened, "buffer", opened)
    is_log = "a" in mode or not set(mode) & set("b+")
    _OpenFile(getattr(buffer, "raw", buffer), change.path, ticket, is_log)
    return opened


class _OpenFile:
    """Follows a file that the script has opened for writing, until it is closed.

    A log stays open for long, and the user's real job may append to it too. So each write to a log
    is a change of its own. For any other file, the change lasts from opening to closing.
    """

    def __init__(self, raw: Any, path: str, ticket: str, is_log: bool) -> None:
        self._raw, self._descriptor, self._written = raw, raw.fileno(), 0
        self._path = path
        self._ticket: str | None = ticket
        self._process = os.getpid()
        self._write, self._close = raw.write, raw.close
        raw.close = self.close
        if is_log:
            self._ticket = None
            link.ask("end", ticket=ticket, span=(0, 0) if "a" in raw.mode else None)
            raw.write, raw.fileno, raw.truncate = self.write, self.fileno, self.truncate
        else:
            link.ask("end", ticket=ticket, is_open=True)

    def write(self, data: Any) -> int | None:
        if self._written > _LONGEST_LOG:
            self._stop_following_writes()
            return self._write(data)
        ticket, span = self._begin(), (0, 0)
        try:
            count = self._write(data)
            position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            span = position - count, position
            self._written += count
            return count
        finally:
            if ticket:
                link.ask("end", ticket=ticket, span=span)

    def fileno(self) -> int:
        self._stop_following_writes()  # native code or another process may write through it
        return self._raw.fileno()

    def truncate(self, *size: int | None) -> int:
        self._stop_following_writes()
        return self._raw.truncate(*size)

    def close(self) -> None:
        for name in ("write", "fileno", "truncate", "close"):
            vars(self._raw).pop(name, None)
        try:
            self._close()
        finally:
            if os.getpid() == self._process:
                changes.end(self._ticket, self._path)  # a memory map keeps it open

    def _begin(self) -> str | None:
        with contextlib.suppress(OSError):
            self._path = str(changes.path_of(self._descriptor))  # it may have been renamed
        inode = os.fstat(self._descriptor).st_ino
        return link.ask("begin_write", path=self._path, inode=inode)

    def _stop_following_writes(self) -> None:
        for name in ("write", "fileno", "truncate"):
            vars(self._raw).pop(name, None)
        self._ticket = self._ticket or self._begin()
        if self._ticket:
            link.ask("end", ticket=self._ticket, is_open=True)
