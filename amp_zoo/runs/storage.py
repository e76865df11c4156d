"""Write stored files atomically, and check their format version when they are read."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from amp_zoo.errors import UserError


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, such that a crash leaves either its old content or its new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"Cannot write {path}: {getattr(cause, 'strerror', cause)}.") from error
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
