"""Which kernels a GPU uses: deterministic ones, or the fastest that cuDNN can find."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def deterministic_kernels(enabled: bool) -> Iterator[None]:
    """Use deterministic kernels. An op that has none, like `grid_sample`'s backward, warns."""
    if not enabled:
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    searched = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = searched


@contextlib.contextmanager
def autotuned_convolutions(enabled: bool) -> Iterator[None]:
    """Turn `cudnn.benchmark` on. It pays only where shapes repeat."""
    was_on = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = was_on or enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_on
