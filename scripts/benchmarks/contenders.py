"""Our loop, and the one that a user would write."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from amp_zoo.doctor import diagnose_step
from amp_zoo.engine.board import Board
from amp_zoo.engine.checkpoint import RunState
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.modes import build_policy
from amp_zoo.engine.small_maps import small_maps_as_products
from amp_zoo.engine.stepper import Stepper
from amp_zoo.engine.terminal import ProgressDisplay
from amp_zoo.precision.devices import find_device
from amp_zoo.precision.fp32_set import Fp32Set
from amp_zoo.precision.tensors import map_tensors
from benchmarks.workloads import Workload


class Contender(Protocol):
    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """Sets the process up as a whole run would once. It is not timed."""

    def step(self, number: int) -> None: ...


class Ours:
    """The real loop's step, with its guards, bookkeeping, progress line and TensorBoard."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        workload: Workload,
        precision: str,
        backend: str = "auto",
        compiled: bool = False,
    ) -> None:
        changed = workload.config.precision.model_copy(
            update={"name": precision, "backend": backend}
        )
        trainer = workload.config.trainer.model_copy(update={"compile": compiled})
        config = workload.config.model_copy(update={"precision": changed, "trainer": trainer})
        self.workload, self.task, self.policy = (
            workload,
            workload.fresh_task(),
            build_policy(config),
        )
        self.state = RunState()
        infer = Inference(self.task, self.policy, lambda: None)
        self.stepper = Stepper(infer, config, self.state, repair=None)
        with self.turn():
            self.stepper.prepare(workload.stage)
        board = Board(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        display = ProgressDisplay(0, config.trainer.steps, show_bar=False)
        stack.enter_context(self.stepper.reporting(board, display))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with (
            small_maps_as_products(self.task, self.policy.device),
            self.policy.applied_to(self.task, self.task.keep_fp32),
        ):
            yield

    def step(self, number: int, measure_memory: bool = False) -> None:
        batches = iter([self.workload.batch(number)])
        self.stepper.take(batches, self.workload.progress(number), measure_memory)

    @property
    def steps(self) -> int:
        return self.state.steps

    @property
    def skipped_steps(self) -> int:
        return self.state.skipped_steps

    @property
    def activation_bytes(self) -> int:
        return self.state.activation_bytes or 0

    def require_compiled(self) -> int:
        """Raise if the steps fell back to uncompiled code. Return how many were compiled again."""
        self.stepper.record_costs()
        if not self.state.compiled:
            raise RuntimeError("The steps ran uncompiled. The warning above says why.")
        return self.state.recompilations

    def backpropagate(self) -> None:
        """Leave the first batch's scaled gradients in the task's parameters."""
        with self.turn():
            batches, progress = [self.workload.batch(0).values], self.workload.progress(0)
            self.stepper.step.backpropagate(batches, progress)

    def diagnose(self) -> Any:
        """Return the diagnoser's report on the first batch."""
        with self.turn():
            batches, progress = [self.workload.batch(0).values], self.workload.progress(0)
            return diagnose_step(self.stepper.step, batches, progress, lambda: None)


class UsersModel:
    """What the plain loop and the peers share: the same task, and how a user would set it up.

    If not `tuned`, memory format, optimiser and kernels are torch's defaults. The fp32 set stands
    in for the `autocast(enabled=False)` blocks that any of them would need to learn in half.
    """

    def __init__(self, workload: Workload, amp: bool, tuned: bool) -> None:
        self.workload, self.amp, self.clip_norm = workload, amp, workload.config.trainer.clip_norm
        self.tuned, self.device = tuned, find_device(workload.config.device)
        self.task = workload.fresh_task().to(self.device)
        if not tuned:
            self.task.to(memory_format=torch.contiguous_format)
        if amp:
            Fp32Set(self.task, self.task.keep_fp32, self.device.type)
        (optimizer,) = self.task.optimizers(workload.stage).values()
        self.optimizer = optimizer if tuned else not_fused(optimizer)

    def schedule(self) -> LambdaLR:
        progress = self.workload.progress
        return LambdaLR(self.optimizer, lambda n: self.task.learning_rate_factor(progress(n)))

    def turn(self) -> contextlib.AbstractContextManager[None]:
        if not self.tuned:
            return contextlib.nullcontext()
        return small_maps_as_products(self.task, self.device)

    def on_device(self, values: Any) -> Any:
        moved = map_tensors(lambda x: x.to(self.device, non_blocking=True), values)
        with torch.no_grad():
            return self.task.after_transfer(moved)


def not_fused(optimizer: Optimizer) -> Optimizer:
    groups = [group | {"fused": None} for group in optimizer.param_groups]
    return type(optimizer)(groups, lr=optimizer.defaults["lr"])  # type: ignore[call-arg]


class Plain(UsersModel):
    """PyTorch's AMP recipe, with its section on clipping. It logs and guards nothing."""

    def __init__(self, workload: Workload, amp: bool, tuned: bool) -> None:
        super().__init__(workload, amp, tuned)
        scale = workload.config.precision.initial_scale
        self.scaler = torch.amp.GradScaler(self.device.type, scale, enabled=amp)
        self.scheduler = self.schedule()
        self.parameters = [x for group in self.optimizer.param_groups for x in group["params"]]
        self.skipped_steps = 0
        self.optimizer.register_step_post_hook(self._count_as_applied)

    def _count_as_applied(self, *_: Any) -> None:
        """The scaler skips an unfused optimiser by not calling it. A fused one skips unseen."""
        self.skipped_steps -= 1

    def step(self, number: int) -> None:
        self.step_on([self.workload.batch(number).values], number)

    def step_on(self, micro_batches: Iterable[Any], number: int) -> None:
        accumulate = self.workload.config.trainer.accumulate
        for batch in micro_batches:
            for loss in self._losses(self.on_device(batch), number):
                self.scaler.scale(loss / accumulate if accumulate > 1 else loss).backward()
        if self.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        self.skipped_steps += 1  # until the hook takes it back
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        with torch.no_grad():
            self.task.after_step(self.workload.progress(number))

    def _losses(self, batch: Any, number: int) -> Iterator[Any]:
        autocast = torch.autocast(self.device.type, torch.float16, enabled=self.amp)
        with autocast:
            given = self.task.losses(batch, self.workload.progress(number))
        parts = iter([self.task.Part(given)]) if isinstance(given, Mapping) else given
        while True:
            with autocast:
                if (part := next(parts, None)) is None:
                    return
            yield sum(part.losses.values())
