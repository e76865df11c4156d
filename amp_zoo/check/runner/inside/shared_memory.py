"""Tell the runner of the shared memory and semaphores that a script makes, so that it frees them.

Python leaves that to a helper process, which the runner ends along with the others.
"""

from __future__ import annotations

import os
from typing import Any

from amp_zoo.check.runner.inside import link
from amp_zoo.check.runner.inside.hooks import wrap


def install() -> None:
    wrap("_posixshmem:shm_open", _open_memory)
    wrap("multiprocessing.resource_tracker:register", _register)
    wrap("joblib.externals.loky.backend.resource_tracker:register", _register)


def _open_memory(stock: Any, path: str, flags: int, *args: Any, **kwargs: Any) -> int:
    descriptor = stock(path, flags, *args, **kwargs)
    if flags & os.O_EXCL:  # memory that the script only attaches to is someone else's
        link.ask("shared", kind="memory", name=path)
    return descriptor


def _register(stock: Any, name: str, rtype: str) -> None:
    if rtype in ("semaphore", "semlock"):
        link.ask("shared", kind="semaphore", name=name)
    stock(name, rtype)
