"""Let Python read a draft in the place of each of the script's files that a cure has edited."""

from __future__ import annotations

import functools
import os
from typing import Any

from amp_zoo.check.runner.inside import link
from amp_zoo.check.runner.inside.hooks import wrap


def install() -> None:
    for reader in ("_io:open_code", "io:open_code", "tokenize:open"):  # imports, runpy, tracebacks
        wrap(reader, lambda stock, path: stock(path_for(path)))
    wrap("importlib.machinery:SourceFileLoader.path_stats", _stats_unless_drafted)


def path_for(path: Any) -> Any:
    """Return the path of a file's draft, or the path as it is if it has none."""
    drafts = link.settings.get("drafts")
    return drafts.get(_real_path(path), path) if drafts else path


@functools.cache
def _real_path(path: Any) -> str:
    return os.path.realpath(path)


def _stats_unless_drafted(stock: Any, loader: Any, path: str) -> Any:
    if path_for(path) != path:
        raise OSError("a draft has no time")  # so that no .pyc file is read, or written
    return stock(loader, path)
