"""The mixed-precision training step, the same for every task and precision.

examples/amp_step.py is this step in plain torch, to copy into a loop of your own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import GradientAverager, broadcast_from_main
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.step_result import LossMeans, StepResult, read_result
from amp_zoo.engine.support.buffers import BufferSnapshot
from amp_zoo.engine.support.hooks import loss_parts
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.precision.policy import Policy


class Step:
    """Takes the training steps of one stage."""

    def __call__(self, batches: Sequence[Any], progress: Progress) -> StepResult:
        """Update the weights from these micro-batches, or skip if anything is inf or NaN."""
        self.buffers.save()  # forward changes BatchNorm statistics, even in a step that is skipped
        self.clear_gradients()
        losses = LossMeans(len(batches))

        # Accumulate gradients. Most tasks have one part for each batch; ProDA has several.
        for index in range(len(batches)):
            parts = loss_parts(self.task, self.micro_batch(batches, index, progress), progress)
            while True:
                with self.policy.autocast():  # forward: convolutions and matmuls run in half
                    part = next(parts, None)
                if part is None:
                    break
                losses.add(part.terms)
                loss = part.total() / len(batches)
                if part.is_only_part and index == len(batches) - 1:
                    loss = self.averager.attach(loss)  # the last backward: all-reduce during it
                if loss.requires_grad and part.parameters != []:  # else all it reaches is frozen
                    self.before_backward(loss)
                    # Backward runs outside autocast. Scaling keeps small fp16 gradients above 0.
                    self.loss_scale.scale(loss).backward(inputs=part.parameters)
        self.averager.finish()  # under torchrun, all ranks now hold the mean gradient

        self.loss_scale.unscale(self.optimizers.values())  # clipping needs the true gradients
        norms = self.optimizers.gradient_norms()  # not finite if any gradient is not
        rates = self.optimizers.learning_rates(self.task.learning_rate_factor(progress))
        result = read_result(losses, norms, self.loss_scale.current(), rates)  # the one host wait

        # All optimisers step, or none. GradScaler.step() would decide for each one on its own.
        if result.finite:
            self.optimizers.clip(self.clip_norm, norms, result.gradient_norms)
            self.optimizers.step(rates)
            with torch.no_grad():
                self.task.after_step(progress)  # an EMA, say, must not follow a skipped step
            broadcast_from_main(self.task.buffers())
        else:
            self.buffers.restore()

        if result.losses_finite and self.optimizers.have_gradients():
            self.loss_scale.update()  # halve it after an overflow, or double it after many steps
        else:
            self.loss_scale.hold(result.scale)  # a smaller scale cannot mend a forward pass
        return result

    def __init__(
        self,
        task: Task,
        policy: Policy,
        optimizers: Optimizers,
        loss_scale: LossScale,
        seed: int,
        clip_norm: float | None = None,
        before_backward: Callable[[Tensor], None] = lambda loss: None,
    ) -> None:
        self.task, self.policy = task, policy
        self.optimizers, self.loss_scale = optimizers, loss_scale
        self.seed, self.clip_norm, self.before_backward = seed, clip_norm, before_backward
        self.buffers = BufferSnapshot(task)
        self.averager = GradientAverager(optimizers.parameters())
        self._all_parameters = list(task.parameters())

    def clear_gradients(self) -> None:
        """Clear all gradients, without `task.zero_grad()`'s walk through the modules each step."""
        for parameter in self._all_parameters + self.optimizers.parameters():
            parameter.grad = None

    def micro_batch(self, batches: Sequence[Any], index: int, progress: Progress) -> Any:
        """Seed the random numbers of one micro-batch, and return it ready on the device."""
        number = ranks.rank() * len(batches) + index  # among the micro-batches of all ranks
        seed_generators(self.seed, "model", progress.step, number, device=self.policy.device)
        with torch.no_grad():
            batch = self.task.after_transfer(self.policy.to_device(batches[index]))
        return self.policy.cast_inputs(batch, self.task.network_inputs)
