"""Hand a checked command to `hydra.main`, which runs its jobs or answers its flag."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hydra
from omegaconf import DictConfig

from amp_zoo.cli.configs import HYDRA_VERSION


@contextlib.contextmanager
def hydra_app(
    job: Callable[[DictConfig], Any], config_name: str, arguments: Sequence[str]
) -> Iterator[Callable[[], None]]:
    """Yield the Hydra application that calls `job` for each job of this command line."""
    argv, sys.argv = sys.argv, ["amp_zoo", *arguments]
    full_error = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so it raises an error, and does not exit
    try:
        yield hydra.main(None, config_name, HYDRA_VERSION)(job)
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full_error
