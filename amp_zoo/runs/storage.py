"""Write stored files atomically, and check their format version when they are read."""

import contextlib
import contextvars
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from amp_zoo.errors import UserError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Told of each file just before it is put in place.
WRITE_LISTENER: contextvars.ContextVar[Callable[[Path, os.stat_result], None] | None] = (
    contextvars.ContextVar("write_listener", default=None)
)


class DiskFull(OSError):
    """There is no room to write. Unlike a `UserError`, that fails a run, and refuses no input."""


def write_error(action: str, cause: BaseException, advice: str = "") -> DiskFull | UserError:
    """Return the error to raise when `action`, such as "write run/last.pt", has failed."""
    message = f"Cannot {action}: {getattr(cause, 'strerror', None) or cause}."
    is_full = getattr(cause, "errno", None) in DISK_FULL
    return DiskFull(message) if is_full else UserError(f"{message} {advice}".rstrip())


def partial_path(path: Path) -> Path:
    """Return the hidden name under which a file is written."""
    return path.with_name(f".{path.stem[:50]}{path.suffix[:10]}.partial")


def put_in_place(partial: Path, path: Path) -> None:
    if listener := WRITE_LISTENER.get():
        listener(path, partial.stat())
    partial.replace(path)


@contextlib.contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Open `path` for writing, such that a crash leaves either its old content or its new one.

    With `sync`, that also holds for a power cut, at the cost of waiting for the disk.
    """
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        put_in_place(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise write_error(f"write {path}", cause) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def duplicate(source: Path, target: Path) -> None:
    """Copy a file: as a hard link, which takes no space or time, if the file system has them."""
    link = target.with_name(f".{target.name}.link")
    try:
        link.unlink(missing_ok=True)
        link.hardlink_to(source)
        link.replace(target)
        link.unlink(missing_ok=True)  # still there if both were the same file already
    except OSError:
        with atomic_write(target) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy)


def require_format(content: Any, newest: int, path: Path, kind: str) -> dict[str, Any]:
    """Return `content` if it is a stored `kind` in a format that this release reads."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} is not an amp_zoo {kind}.")
    if content["format"] > newest:
        raise UserError(
            f"{path} has format {content['format']}, and this amp_zoo reads formats up to "
            f"{newest}. Upgrade amp_zoo."
        )
    return content
