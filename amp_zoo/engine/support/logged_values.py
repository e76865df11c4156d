"""Collect what a task passes to `Task.log` in one step."""

import numbers
import statistics
from collections import defaultdict

import torch
from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.errors import UserError


class LoggedValues:
    """Sums each name's values where they are, so that logging makes the host wait for nothing."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def clear(self) -> None:
        self._sums.clear()

    def add(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().float().reshape(())
        elif isinstance(value, numbers.Real):
            value = float(value)
        else:
            what = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UserError(f"log() takes a number or a scalar tensor, but '{name}' is {what}.")
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + value, count + 1

    def means(self) -> dict[str, float]:
        """Return each name's mean over its calls, and then over the ranks that logged it."""
        by_name = defaultdict(list)
        for means in ranks.gather(self._own_means):
            for name, mean in means.items():
                by_name[name].append(mean)
        return {name: statistics.mean(means) for name, means in by_name.items()}

    @torch.no_grad()
    def _own_means(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self._sums.items()}
