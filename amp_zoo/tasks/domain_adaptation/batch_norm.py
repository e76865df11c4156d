"""Choose the images that update BatchNorm's running statistics.

A network with the source's statistics normalises the target wrongly, so this choice can matter more
than any loss.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn

from amp_zoo.engine.options.freezing import BATCH_NORMS
from amp_zoo.tasks.domain_adaptation.config import Statistics

View = Literal["source", "target", "strong"]  # `target` is the target's weak view


def batch_norms(network: nn.Module) -> list[Any]:
    """Return the network's BatchNorm layers."""
    return [module for module in network.modules() if isinstance(module, BATCH_NORMS)]


@contextlib.contextmanager
def normalising(network: nn.Module, following: Statistics, view: View) -> Iterator[None]:
    """Set BatchNorm's mode for a forward pass on `view`.

    Each view is normalised with its batch statistics, and only the view named by `following`
    updates the running statistics (`all`: every view). The running statistics are used instead if
    they are `frozen`, and for the strong view when they follow the target, as in evaluation.
    """
    uses_batch_statistics = following != "frozen" and (following, view) != ("target", "strong")
    momentum = None if following in (view, "all") else 0.0  # 0 leaves the running statistics alone
    with _batch_norms(network, uses_batch_statistics, momentum):
        yield


def averaging(network: nn.Module, batches_before: int) -> contextlib.AbstractContextManager[None]:
    """Make the running statistics the plain mean over this batch and those before it."""
    return _batch_norms(network, True, 1 / (batches_before + 1))


@contextlib.contextmanager
def _batch_norms(network: nn.Module, training: bool, momentum: float | None) -> Iterator[None]:
    """Set all BatchNorms' mode and momentum for a while. A momentum of None keeps theirs."""
    norms = batch_norms(network)
    before = [(norm.training, norm.momentum) for norm in norms]
    for norm in norms:
        norm.training = training
        if momentum is not None:
            norm.momentum = momentum
    try:
        yield
    finally:
        for norm, settings in zip(norms, before, strict=True):
            norm.training, norm.momentum = settings
