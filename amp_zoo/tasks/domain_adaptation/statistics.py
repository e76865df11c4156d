"""Which pictures BatchNorm's running statistics follow. Between domains, much depends on it."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from torch import nn

from amp_zoo.tasks.domain_adaptation.config import Statistics

View = Literal["source", "target", "strong"]  # `target` is the target's weak view


@contextlib.contextmanager
def normalising(network: nn.Module, following: Statistics, view: View) -> Iterator[None]:
    """Each domain is normalised by its own batch, and only the one that is followed is remembered.

    When the target is followed, its strong view gets the remembered statistics, as evaluation will.
    """
    by_batch = following != "frozen" and (following, view) != ("target", "strong")
    with _batch_norms(network, by_batch, None if following in (view, "all") else 0.0):
        yield


def averaging(network: nn.Module, batches_before: int) -> contextlib.AbstractContextManager[None]:
    """Make the running statistics the plain mean over this batch and those before it."""
    return _batch_norms(network, True, 1 / (batches_before + 1))


@contextlib.contextmanager
def _batch_norms(network: nn.Module, training: bool, momentum: float | None) -> Iterator[None]:
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    before = [(norm.training, norm.momentum) for norm in norms]
    for norm in norms:
        norm.training, norm.momentum = training, norm.momentum if momentum is None else momentum
    try:
        yield
    finally:
        for norm, settings in zip(norms, before, strict=True):
            norm.training, norm.momentum = settings
