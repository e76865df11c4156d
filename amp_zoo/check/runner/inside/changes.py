"""Tell the runner when a change to files begins, and when it is over.

At the beginning the runner sets the old files aside. At the end it notes what the script has left,
so that it can tell a later change by another process from the script's own.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from amp_zoo.check.runner.inside import link

How = Literal["create", "remove", "overwrite", "edit"]

# Libraries manage these folders themselves, and share them with other jobs.
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PIP_CACHE_DIR"),
)
_CACHES = ("huggingface", "torch", "torch_extensions", "pip", "uv", "matplotlib")  # in ~/.cache

running_downloads: list[None] = []  # an item for each; a download may use several threads
_still_open: dict[str, tuple[int, int] | None] = {}  # the file of each change that is not over


class Change(NamedTuple):
    """What is about to happen to a path.

    Attributes:
        path: Absolute, with no symbolic link among its folders.
        how: "create" fails if the path exists. "remove" takes the name away, or gives it to another
            file, and does not write to the old one. "overwrite" discards the content, and "edit"
            keeps some.
        is_tree: Whether it also happens to everything below the path.
        new_files_stay: Whether a file that did not exist is a download, which is not undone.
    """

    path: str
    how: How
    is_tree: bool = False
    new_files_stay: bool = False


def change_of(file: Any, how: How, is_tree: bool = False, dir_fd: Any = None) -> Change | None:
    """Return the change to a path or a descriptor. None if it is no file, or is in a cache."""
    try:
        path = path_of(file) if isinstance(file, int) else Path(os.fsdecode(file))
        path = path_of(dir_fd) / path if dir_fd is not None else path.absolute()
        path = resolved(path, how)
    except (TypeError, ValueError, OSError):  # a buffer, or what the call itself will refuse
        return None
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    managed = [*(f"{cache}/{x}" for x in _CACHES), *map(os.environ.get, _CACHE_VARIABLES)]
    caches = [cache, "~/Library/Caches", "~/.triton", "~/nltk_data"]
    is_compiled = any(x == "__pycache__" or x.startswith("torchinductor_") for x in path.parts)
    if is_compiled or _is_in_a_cache(path, managed):
        return None
    return Change(str(path), how, is_tree, bool(running_downloads) or _is_in_a_cache(path, caches))


def resolved(path: Path, how: How) -> Path:
    """Resolve symbolic links as the change will: removing or creating one does not follow it."""
    if how in ("create", "remove") and path.name != "..":
        return Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.realpath(path))


def path_of(descriptor: int) -> Path:
    """Return the path of an open file or folder."""
    if sys.platform == "darwin":
        name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
        return Path(os.fsdecode(name.rstrip(b"\0")))
    return Path("/proc/self/fd") / Path(f"/proc/self/fd/{descriptor}").readlink()


def _is_in_a_cache(path: Path, folders: Iterable[str | None]) -> bool:
    # With TORCH_HOME=. the whole project would count as a cache.
    below, project = f"{path}/", f"{link.settings['working_folder']}/"
    names = (_prefix_of(x) for x in folders if x)
    return any(below.startswith(x) and not project.startswith(x) for x in names)


@functools.lru_cache
def _prefix_of(folder: str) -> str:
    return os.path.realpath(os.path.expanduser(folder)).rstrip("/") + "/"  # noqa: PTH111


def begin(*changes: Change | None, is_move: bool = False) -> str | None:
    """Have files set aside. Return a ticket for `end`, or None if there was nothing to protect."""
    end_closed()
    if not (wanted := [x for x in changes if x]):
        return None
    return link.ask("begin", changes=wanted, is_move=is_move and len(wanted) == 2)


def end(ticket: str | None, path: str | None = None) -> None:
    """Say that a change is over. If `path` is still open here, it is over once that is closed."""
    if ticket is None:
        return
    is_open = path is not None and _identity(path) in _open_files()
    link.ask("end", ticket=ticket, is_open=is_open)
    if is_open and path:
        _still_open[ticket] = _identity(path)


def end_closed() -> None:
    """End the changes whose files have been closed since they began."""
    if _still_open:
        open_files = _open_files()
        for ticket, file in list(_still_open.items()):
            if file not in open_files and _still_open.pop(ticket, None):
                end(ticket)


@contextlib.contextmanager
def changing(*changes: Change | None, is_move: bool = False) -> Iterator[None]:
    """Protect files from a block that is done with them when it ends."""
    ticket = begin(*changes, is_move=is_move)
    try:
        yield
    finally:
        end(ticket)


def _identity(file: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_files() -> set[tuple[int, int]]:
    return {x for name in os.listdir("/dev/fd") if (x := _identity(int(name)))}  # noqa: PTH208


os.register_at_fork(after_in_child=_still_open.clear)  # they are the parent's to end
