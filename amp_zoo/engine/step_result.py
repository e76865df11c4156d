"""What a training step reports, and how it is fetched from the device in one transfer."""

import dataclasses
import itertools
import math

import torch
from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.engine.task_types import Losses


@dataclasses.dataclass(frozen=True)
class StepResult:
    """The numbers of one training step, whether it was applied or skipped.

    Attributes:
        losses: Each loss term's mean over the micro-batches and ranks.
        gradient_norms: For each optimiser, after unscaling and before clipping.
        learning_rates: For each optimiser, the rate of each parameter group.
        scale: The loss scale that the step used. It is 1 unless the precision is fp16 AMP.
    """

    losses: dict[str, float]
    gradient_norms: dict[str, float]
    learning_rates: dict[str, list[float]]
    scale: float

    @property
    def terms_not_finite(self) -> list[str]:
        """The names of the loss terms that are inf or NaN."""
        return [name for name, value in self.losses.items() if not math.isfinite(value)]

    @property
    def losses_finite(self) -> bool:
        return not self.terms_not_finite

    @property
    def finite(self) -> bool:
        """Whether all losses and gradients were finite, and so the step was applied."""
        return self.losses_finite and all(map(math.isfinite, self.gradient_norms.values()))


class LossMeans:
    """Averages each loss term over a step's micro-batches, on the device."""

    def __init__(self, batch_count: int) -> None:
        self._batch_count = batch_count
        self.by_name: dict[str, Tensor] = {}

    def add(self, terms: Losses) -> None:
        for name, loss in terms.items():
            part = loss.detach().float() / self._batch_count
            self.by_name[name] = self.by_name[name] + part if name in self.by_name else part


def read_result(
    losses: LossMeans, norms: dict[str, Tensor], scale: Tensor, rates: dict[str, list[float]]
) -> StepResult:
    """Copy all of a step's scalars to the host at once, and average the losses over the ranks."""
    scalars = [*losses.by_name.values(), *norms.values(), scale]
    values = torch.stack([x.to(scale, non_blocking=x.is_cpu).reshape(()) for x in scalars]).tolist()
    by_rank = ranks.gather(lambda: dict(zip(losses.by_name, values, strict=False)))
    return StepResult(
        losses={
            name: sum(terms.get(name, 0.0) for terms in by_rank) / len(by_rank)
            for name in itertools.chain(*by_rank)
        },
        gradient_norms=dict(zip(norms, values[len(losses.by_name) : -1], strict=True)),
        learning_rates=rates,
        scale=values[-1],
    )
