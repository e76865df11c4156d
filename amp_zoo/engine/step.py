"""The training step, the same for every task and precision. Start reading at `Step.__call__`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from amp_zoo.engine import ranks
from amp_zoo.engine.buffers import BufferSnapshot
from amp_zoo.engine.replicas import copy_from_first, gradient_averager
from amp_zoo.engine.seeding import seed_generators
from amp_zoo.engine.task import Losses, Part, Progress, Task
from amp_zoo.precision.policy import Policy


@dataclasses.dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    gradient_norms: dict[str, float]  # by optimiser: unscaled, before clipping
    scale: float

    @property
    def gradients_finite(self) -> bool:
        return all(map(math.isfinite, self.gradient_norms.values()))

    @property
    def finite(self) -> bool:
        return self.gradients_finite and all(map(math.isfinite, self.losses.values()))


@dataclasses.dataclass
class Step:
    task: Task
    policy: Policy
    optimizers: Mapping[str, Optimizer]
    scaler: torch.amp.GradScaler
    seed: int
    clip_norm: float | None

    def __call__(self, batches: Sequence[Any], progress: Progress) -> StepResult:
        """Attempt one update. If anything is not finite, nothing changes but the loss scale."""
        self.is_updating = False
        self.buffers.save()
        losses = self.backpropagate(batches, progress, averager=self._averager)
        self.is_updating = True  # from here on, the step cannot be taken again
        norms, scale = {}, self.scaler.scale(self._one)  # get_scale() would synchronise
        for name, optimizer in self.optimizers.items():
            self.scaler.unscale_(optimizer)
            gradients = [p.grad.float() for p in self._parameters[name] if p.grad is not None]
            norms[name] = get_total_norm(gradients)  # not finite if any gradient is not
        result = self._read(losses, norms, scale)

        if result.finite:
            self._set_learning_rates(progress)
            # Not scaler.step(): it decides for each optimiser alone, and never sees the losses.
            for name, optimizer in self.optimizers.items():
                if self.clip_norm is not None and result.gradient_norms[name] > self.clip_norm:
                    clip_grads_with_norm_(self._parameters[name], self.clip_norm, norms[name])
                optimizer.step()
            with torch.no_grad():
                self.task.after_step(progress)
            copy_from_first(self.task.buffers())
        else:
            self.buffers.restore()
        self._update_scale(result)
        return result

    def _update_scale(self, result: StepResult) -> None:
        """The scaler sees only gradients. With none, or if a loss alone was spoiled, it stays."""
        saw_any = any(p.grad is not None for group in self._parameters.values() for p in group)
        stays = not saw_any or (result.gradients_finite and not result.finite)
        self.scaler.update(result.scale if stays else None)

    def backpropagate(
        self,
        batches: Sequence[Any],
        progress: Progress,
        only_term: str | None = None,
        averager: Callable[[], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Leave scaled gradients in `.grad`; return each loss term's mean over micro-batches."""
        for parameter in self._all_parameters:
            parameter.grad = None
        means: dict[str, Tensor] = {}
        for losses, inputs, is_last in self.parts(batches, progress, self.policy.autocast):
            terms = [loss for name, loss in losses.items() if only_term in (None, name)]
            total = sum(terms, start=torch.zeros(())) / len(batches)
            if averager and is_last:  # the all-reduce then overlaps with this backward pass
                total, averager = total + averager(), None
            if total.requires_grad and inputs != []:
                self.scaler.scale(total).backward(inputs=inputs)
            for name, loss in losses.items():
                means[name] = means.get(name, 0) + loss.detach().float() / len(batches)
        if averager:  # a generator does not say beforehand which part is its last
            averager().backward()
        return means

    def parts(
        self, batches: Sequence[Any], progress: Progress, autocast: Callable[[], torch.autocast]
    ) -> Iterator[tuple[Losses, list[nn.Parameter] | None, bool]]:
        """Compute each part under autocast, and yield it outside, where backward belongs.

        With its losses come the parameters that they may change, and whether it is surely the last.
        """
        for index, batch in enumerate(batches):
            number = ranks.own() * len(batches) + index  # among the micro-batches of all ranks
            seed_generators(self.seed, "model", progress.step, number, device=self.policy.device)
            with torch.no_grad():
                placed = self.task.after_transfer(self.policy.to_device(batch))
            placed = self.policy.cast_inputs(placed, self.task.network_inputs)
            with autocast():
                given = self.task.losses(placed, progress)
            if isinstance(given, Mapping):
                yield given, None, index == len(batches) - 1
                continue
            while True:
                with autocast():
                    part = next(given, None)
                if part is None:
                    break
                yield part.losses, _trainable(part), False

    def _read(
        self, losses: dict[str, Tensor], norms: dict[str, Tensor], scale: Tensor
    ) -> StepResult:
        """Fetch all that the host needs from the device: the step's one synchronisation."""
        scalars = [*losses.values(), *norms.values(), scale]
        values = torch.stack([x.to(self._one).reshape(()) for x in scalars]).tolist()
        each_rank = ranks.gather(lambda: dict(zip(losses, values, strict=False)))
        return StepResult(
            losses={
                name: sum(own.get(name, 0.0) for own in each_rank) / len(each_rank)
                for name in itertools.chain(*each_rank)
            },
            gradient_norms=dict(zip(norms, values[len(losses) : -1], strict=True)),
            scale=values[-1],
        )

    def learning_rates(self, progress: Progress) -> dict[str, list[float]]:
        """For each optimiser, the rate of each parameter group: a function of the step alone."""
        factor = self.task.learning_rate_factor(progress)
        return {name: [rate * factor for rate in rates] for name, rates in self._base_rates.items()}

    def _set_learning_rates(self, progress: Progress) -> None:
        for name, rates in self.learning_rates(progress).items():
            for group, rate in zip(self.optimizers[name].param_groups, rates, strict=True):
                group["lr"] = rate

    def __post_init__(self) -> None:
        groups = {name: optimizer.param_groups for name, optimizer in self.optimizers.items()}
        self.buffers = BufferSnapshot(self.task)
        self._base_rates = {name: [group["lr"] for group in groups[name]] for name in groups}
        self._parameters = {
            name: [parameter for group in groups[name] for parameter in group["params"]]
            for name in groups
        }
        self._all_parameters = list(self.task.parameters())
        self._averager = gradient_averager(list(itertools.chain(*self._parameters.values())))
        self._one = torch.ones((), device=self.policy.device)


def _trainable(part: Part) -> list[nn.Parameter] | None:
    return None if part.parameters is None else [p for p in part.parameters if p.requires_grad]
