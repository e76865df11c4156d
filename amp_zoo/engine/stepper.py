"""All that surrounds one step: its batches, repairs, shadow, counters and reports."""

import contextlib
import functools
import itertools
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from amp_zoo.engine import failure, ranks
from amp_zoo.engine.batches import Batch
from amp_zoo.engine.board import Board
from amp_zoo.engine.checkpoint import RunState
from amp_zoo.engine.compiling import Compiled
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.determinism import autotuned_convolutions
from amp_zoo.engine.examination import Repairer
from amp_zoo.engine.hashing import chain_sha256
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.memory import PeakMemory, SavedBytes
from amp_zoo.engine.shadow import measure_shadow
from amp_zoo.engine.step import Step, StepResult
from amp_zoo.engine.task import Progress
from amp_zoo.engine.terminal import ProgressDisplay

log = logging.getLogger(__name__)


class Stepper:
    """Call `prepare` for each stage, and `take` inside `reporting`."""

    def __init__(
        self, infer: Inference, config: RunConfig, state: RunState, repair: Repairer | None
    ) -> None:
        self.task, self.policy, self.infer = infer.task, infer.policy, infer
        self.config, self.options, self.state = config, config.trainer, state
        self.scaler = torch.amp.GradScaler(
            self.policy.device.type,
            init_scale=config.precision.initial_scale,
            growth_interval=config.precision.growth_interval,
            enabled=self.policy.precision.scales_loss,
        )
        self.state_is_whole = True  # false while the task may be half-way through a change
        self._repair, self._had_failed = repair, state.failure is not None
        self._seconds: deque[float] = deque(maxlen=1000)
        self._peak = PeakMemory(self.policy.device, state.peak_memory_bytes)
        self._compiled = Compiled(self.task, self.policy, self.options)
        self._shadow_every = self.options.shadow_every if ranks.is_first() else 0
        if self._shadow_every and not self.policy.precision.autocast_dtype:
            log.info("precision=%s has no autocast, so it takes no shadow steps.", self.policy.name)
            self._shadow_every = 0

    def prepare(self, stage: str) -> None:
        optimizers, clip_norm = self.task.optimizers(stage), self.options.clip_norm
        self.step = Step(
            self.task, self.policy, optimizers, self.scaler, self.config.seed, clip_norm
        )

    @contextlib.contextmanager
    def reporting(self, board: Board, display: ProgressDisplay) -> Iterator[None]:
        self._board, self._display = board, display
        self._compiled.start()
        with contextlib.closing(board), contextlib.closing(self._compiled), display:
            yield

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        self.state_is_whole = False
        yield
        self.state_is_whole = True

    def record_costs(self) -> None:
        self.state.recompilations += self._compiled.take_recompilations()
        if self._seconds:
            self.state.step_seconds = statistics.median(self._seconds)
        self.state.peak_memory_bytes, self.state.compiled = self._peak.bytes(), self._compiled.names

    def take(self, loader: Iterator[Batch], progress: Progress, measure_memory: bool) -> None:
        with autotuned_convolutions(self.task.static_shapes and not self.options.deterministic):
            self._take(loader, progress, measure_memory)

    def _take(self, loader: Iterator[Batch], progress: Progress, measure_memory: bool) -> None:
        state = self.state
        asked = time.perf_counter()
        batches, hashes = self._next_batches(loader)
        waited = time.perf_counter() - asked
        if not self.task.training:
            self.task.train()
        if self._repair and (progress.stage_step == 0 or self._had_failed):
            why = "on which the run failed" if self._had_failed else "the first"
            self._had_failed = False
            with self._peak.paused():
                self._repair(self.step, batches, progress, why)
        if is_multiple(progress.step + 1, self._shadow_every):
            self._shadow(batches, progress)
        result = self._attempt(batches, progress, measure_memory)

        state.steps += 1
        state.skipped_steps += not result.finite
        state.skips_in_a_row = 0 if result.finite else state.skips_in_a_row + 1
        state.batches_sha256 = functools.reduce(chain_sha256, hashes, state.batches_sha256)
        state.data_wait_seconds += waited
        state.training_seconds += waited + self._seconds[-1]
        self._report(progress, result)

    def _attempt(self, batches: list[Any], progress: Progress, measure_memory: bool) -> StepResult:
        with self.changing_state():
            self._compiled.prepare(self.step, batches, progress)
        started = time.perf_counter()
        with self.changing_state():
            with self._measuring_memory() if measure_memory else contextlib.nullcontext():
                result = self._step_or_uncompile(batches, progress)
            stall = None if result.finite else self._check_for_stall(batches, progress, result)
        if not stall:
            self._seconds.append(time.perf_counter() - started)
            return result
        with self._peak.paused():
            if not (self._repair and self._repair(self.step, batches, progress, "which stalls")):
                raise failure.Stalled(stall)
        self.state.skips_in_a_row = 0
        if self.scaler.is_enabled():
            self.scaler.update(new_scale=self.config.precision.initial_scale)
        return self._attempt(batches, progress, measure_memory)

    def _next_batches(self, loader: Iterator[Batch]) -> tuple[list[Any], list[str]]:
        """This rank's micro-batches, and the hashes of all ranks'. Here all ranks stop, or none."""
        values: list[Any] = []

        def load() -> list[str]:
            self.infer.check_for_stop()
            batches = list(itertools.islice(loader, self.options.accumulate))
            values.extend(batch.values for batch in batches)
            return [batch.fingerprint for batch in batches]

        return values, list(itertools.chain(*ranks.gather(load)))

    def _step_or_uncompile(self, batches: list[Any], progress: Progress) -> StepResult:
        try:
            with self._compiled.stepping(progress):
                return self.step(batches, progress)
        except Exception as error:
            if not self._compiled.names or self.step.is_updating:
                raise
            # Compiled code can raise anything. An error of the task's own will come again.
            self._compiled.give_up(error)
        self.step.buffers.restore()
        return self.step(batches, progress)

    def _shadow(self, batches: list[Any], progress: Progress) -> None:
        with self._peak.paused():
            shadow = measure_shadow(self.step, batches, progress)
        self._board.add_shadow(progress.step + 1, shadow)
        errors = ", ".join(f"{name} {error:.2g}" for name, error in shadow.loss_errors.items())
        log.info(
            "Shadow of step %d: gradient cosine %.4f; relative error of %s.",
            *(progress.step, shadow.gradient_cosine, errors),
        )

    def _check_for_stall(
        self, batches: list[Any], progress: Progress, result: StepResult
    ) -> dict[str, Any] | None:
        skips = self.state.skips_in_a_row + 1
        reason = failure.stall_reason(self.task, result, skips, self.options.steps)
        if reason is None:
            return None
        if self.scaler.is_enabled():
            self.scaler.update(new_scale=result.scale)  # save the state from before this step
        return failure.explain(reason, self.step, batches, progress, result)

    def _report(self, progress: Progress, result: StepResult) -> None:
        done, skipped = self.state.steps, self.state.skipped_steps
        if not result.finite:
            terms = [name for name, value in result.losses.items() if not math.isfinite(value)]
            what = f"loss {', '.join(terms)}" if terms else "gradients"
            log.info(
                "Skipped step %d: %s not finite at scale %g.", progress.step, what, result.scale
            )
        self._display.update(done, sum(result.losses.values()), result.scale, skipped)
        if done in (1, self.options.steps) or done % self.options.log_every == 0:
            rates = self.step.learning_rates(progress)
            self._board.add_step(done, result, rates, skipped, self._seconds[-1])

    @contextlib.contextmanager
    def _measuring_memory(self) -> Iterator[None]:
        saved, state = SavedBytes(self.task), self.state
        with saved.measuring():
            yield
        state.activation_bytes = max(state.activation_bytes or 0, saved.activations)
        state.weight_copy_bytes = max(state.weight_copy_bytes or 0, saved.weight_copies)


def is_multiple(steps: int, period: int) -> bool:
    return period > 0 and steps % period == 0
