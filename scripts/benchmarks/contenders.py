"""Our loop, and the one that a user would write."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from amp_zoo.callbacks.memory import Memory
from amp_zoo.callbacks.progress import ProgressDisplay
from amp_zoo.callbacks.repair import diagnose_step
from amp_zoo.callbacks.skips import SkippedSteps
from amp_zoo.callbacks.tensorboard import TensorBoard
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.loop import Loop
from amp_zoo.engine.support import hooks, replay
from amp_zoo.precision.cpu.small_maps import small_map_kernels
from amp_zoo.precision.devices import find_device
from amp_zoo.precision.fp32_set import Fp32Set
from amp_zoo.precision.tensors import map_tensors
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState
from amp_zoo.trainer.modes import build_policy, precision_applied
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
        self.config, self.state = config, RunState()
        infer = Inference(self.task, self.policy, lambda: None)
        folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        callbacks = [Memory(self.policy.device), SkippedSteps(), TensorBoard(config)]
        callbacks.append(ProgressDisplay(show_bar=False))
        with self.turn():
            self.loop = Loop(infer, config, folder, self.state, None, callbacks)
            self.loop.prepare_stage(workload.stage)
        stack.enter_context(self.loop.started())

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        return precision_applied(self.task, self.policy, self.config, self.state)

    def step(self, number: int) -> None:
        self.loop.take_step(iter([self.workload.batch(number)]), self.workload.progress(number))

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
        if not self.loop.compiled.names:
            raise RuntimeError("The steps ran uncompiled. The warning above says why.")
        return self.state.recompilations

    def backpropagate(self) -> None:
        """Leave the first batch's scaled gradients in the task's parameters."""
        with self.turn():
            batches, progress = [self.workload.batch(0).values], self.workload.progress(0)
            replay.backward(self.loop.run.step, batches, progress)

    def diagnose(self) -> Any:
        """Return the diagnoser's report on the first batch."""
        with self.turn():
            batches, progress = [self.workload.batch(0).values], self.workload.progress(0)
            return diagnose_step(self.loop.run.step, batches, progress, lambda: None)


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
        (optimizer,) = hooks.optimizers_of(self.task.optimizers(workload.stage)).values()
        self.optimizer = optimizer if tuned else not_fused(optimizer)

    def schedule(self) -> LambdaLR:
        progress = self.workload.progress
        return LambdaLR(self.optimizer, lambda n: self.task.learning_rate_factor(progress(n)))

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        if not self.tuned:
            return contextlib.nullcontext()
        return small_map_kernels(self.task, self.device)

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
            given: Any = self.task.losses(batch, self.workload.progress(number))
        parts = iter([self.task.Part(given)]) if isinstance(given, Mapping) else given
        while True:
            with autocast:
                if (part := next(parts, None)) is None:
                    return
            yield sum(part.losses.values())
