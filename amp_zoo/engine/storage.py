"""What all stored files share: they are written whole or not at all, and carry a version."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from amp_zoo.errors import UserError


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A crash at any moment leaves `path` with its old content or its new one."""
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
