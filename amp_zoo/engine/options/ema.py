"""`trainer.ema`: an exponential moving average (EMA) of the weights, in fp32."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.engine.options.freezing import BATCH_NORMS
from amp_zoo.precision.torch_private import copy_all, lerp_all
from amp_zoo.runs.state import RunState


class WeightAverage:
    """Averages one stage's trained parameters and their BatchNorm statistics.

    The weights of k applied steps ago count in proportion to decay^k. As with Adam's moments, the
    sum is divided by that of the factors, so the initial weights leave no trace in a short run.
    With a `decay` of None, nothing is averaged and no method changes anything.
    """

    def __init__(
        self,
        task: nn.Module,
        trained: Iterable[nn.Parameter],
        decay: float | None,
        state: RunState,
    ) -> None:
        self._decay, self._state = decay, state
        self._names = _averaged_tensors(task, set(trained)) if decay else {}
        self._weights = list(self._names)
        self._averages: list[Tensor] = []  # none until the first applied step

    @torch.no_grad()
    def update(self) -> None:
        """Add the current weights. Call it after each applied step."""
        if not (self._decay and self._weights):
            return
        if not self._averages:
            self._averages, self._state.ema_total = list(map(_precise_copy, self._weights)), 0.0
        self._state.ema_total = self._decay * self._state.ema_total + 1
        weights = [x.to(mean.dtype) for x, mean in zip(self._weights, self._averages, strict=True)]
        lerp_all(self._averages, weights, 1 / self._state.ema_total)

    @torch.no_grad()
    def copy_to_task(self) -> None:
        """Overwrite the task's weights with their averages."""
        if self._averages:
            copy_all(self._weights, self._averages)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the task the averages for a block, and then its own weights again."""
        if not self._averages:
            yield
            return
        raw = [weight.detach().clone() for weight in self._weights]
        try:
            self.copy_to_task()
            yield
        finally:
            with torch.no_grad():
                copy_all(self._weights, raw)

    def split(self, weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Put the averages into a `state_dict`. Return it, and the tensors that they replaced."""
        raw = {}
        for names, average in zip(self._names.values(), self._averages, strict=False):
            for name in filter(weights.__contains__, names):
                raw[name], weights[name] = weights[name], average
        return weights, raw

    @torch.no_grad()
    def load(self, averaged: Mapping[str, Tensor]) -> None:
        """Go on from the averages in a `state_dict` that `split` returned."""
        self._averages = list(map(_precise_copy, self._weights))
        for names, average in zip(self._names.values(), self._averages, strict=True):
            if names[0] in averaged:
                average.copy_(averaged[names[0]])


def _averaged_tensors(task: nn.Module, trained: set[nn.Parameter]) -> dict[Tensor, list[str]]:
    """Return each tensor to average with its names. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for prefix, module in task.named_modules(remove_duplicate=False):
        own = list(module.named_parameters(prefix, recurse=False, remove_duplicate=False))
        chosen: list[tuple[str, Tensor]] = [(name, x) for name, x in own if x in trained]
        if isinstance(module, BATCH_NORMS) and (chosen or not own):
            buffers = module.named_buffers(prefix, recurse=False)
            chosen += [(name, x) for name, x in buffers if x.is_floating_point()]
        for name, tensor in chosen:
            names.setdefault(tensor, []).append(name)
    return names


def _precise_copy(weight: Tensor) -> Tensor:
    """Copy in fp32 or better. In half, an update of a thousandth would be rounded away."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
