"""The training loop: stages, steps, evaluations and checkpoints, until the run ends."""

import contextlib
import functools
import itertools
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from amp_zoo import broken_files
from amp_zoo.engine import failure, ranks, restore
from amp_zoo.engine.batches import Batch, count_workers
from amp_zoo.engine.board import Board
from amp_zoo.engine.checkpoint import Checkpoint, RunState
from amp_zoo.engine.compiling import Compiled
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.examination import Repairer
from amp_zoo.engine.hashing import chain_sha256
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.memory import PeakMemory, SavedBytes
from amp_zoo.engine.run_folder import RunFolder
from amp_zoo.engine.shadow import measure_shadow
from amp_zoo.engine.signals import Interrupted
from amp_zoo.engine.stages import begin_stage, own_batch_numbers, plan_stages, stage_batches
from amp_zoo.engine.step import Step, StepResult
from amp_zoo.engine.task import Progress
from amp_zoo.engine.terminal import ProgressDisplay
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


class Stalled(Exception):
    """The run cannot progress. Its argument is the summary's `failure`."""


class Loop:
    """Building it checks all that can be refused; only `run` writes to the folder."""

    def __init__(
        self,
        infer: Inference,
        config: RunConfig,
        folder: RunFolder,
        state: RunState,
        resumed: Checkpoint | None,
        repair: Repairer | None,
    ) -> None:
        self.task, self.policy, self.infer = infer.task, infer.policy, infer
        self.config, self.options, self.folder, self.state = config, config.trainer, folder, state
        self.plan = plan_stages(self.task.stages(), self.options.steps)
        self.scaler = torch.amp.GradScaler(
            self.policy.device.type,
            init_scale=config.precision.initial_scale,
            growth_interval=config.precision.growth_interval,
            enabled=self.policy.precision.scales_loss,
        )
        self.validation = self.task.validation_data()
        self.total_steps = max(steps.stop for steps in self.plan.values())
        self.optimizers: Mapping[str, Optimizer] = {}
        self._prepare_stage(state.stage if state.stage in self.plan else next(iter(self.plan)))
        self._resumed, self._saved_step = resumed is not None, state.steps
        self._repair, self._had_failed = repair, state.failure is not None
        self._step_seconds: deque[float] = deque(maxlen=1000)
        self._state_is_whole = True  # false while the task may be half-way through a change
        self._peak = PeakMemory(self.policy.device, state.peak_memory_bytes)
        self._workers = count_workers(self.options.workers, self.policy.device)
        self._compiled = Compiled(self.task, self.policy, self.options.compile)
        self._shadow_every = (
            self.options.shadow_every if self.policy.precision.autocast_dtype else 0
        )
        if self._shadow_every != self.options.shadow_every:
            log.info("precision=%s has no autocast, so it takes no shadow steps.", self.policy.name)
        if resumed is not None:
            self._resume(resumed)

    def run(self) -> None:
        """Train to the last step, or until `Interrupted`. A failure is left in the state.

        Whatever ends the run, the state is saved if it is whole.
        """
        state = self.state
        if ranks.is_first():
            self._prepare_folder()
        with self.reporting():
            try:
                self._run_stages()
            except Stalled as stall:
                state.failure = stall.args[0]
            except Interrupted:
                self._save_if_whole()
                raise
            except Exception as error:
                state.failure = failure.describe_error(error, state.steps, self.config)
            self._save_if_whole()

    def _prepare_folder(self) -> None:
        self.folder.summary_file.unlink(missing_ok=True)
        if self.folder.steps_back:  # only now, when nothing can refuse the run any more
            self.folder.step_back()
        self.folder.write_config(self.config)
        best = self.folder.best_checkpoint
        if self._resumed and self.state.best is None and best.exists():
            best.replace(best.with_stem(f"best-before-step-{self.state.steps}"))

    @contextlib.contextmanager
    def reporting(self, show_bar: bool = True) -> Iterator[None]:
        """Steps can be taken inside this block."""
        self.board = Board(self.folder.path, self.state.steps if self._resumed else None)
        self.board.add_hparams(self.config)
        self.display = ProgressDisplay(self.state.steps, self.total_steps, show_bar)
        self._compiled.start()
        with contextlib.closing(self.board), contextlib.closing(self._compiled), self.display:
            yield

    def _run_stages(self) -> None:
        state, stages = self.state, list(self.plan)
        self._evaluate_if_due()
        remaining = stages[stages.index(state.stage) if state.stage else 0 :]
        for stage, following in itertools.zip_longest(remaining, remaining[1:]):
            self._run_stage(stage, following)
        if ruined := failure.check_last_weights(self.task, state):
            raise Stalled(ruined)
        if state.skipped_steps == state.steps > 0:
            log.warning("Every step was skipped. Train longer, or lower precision.initial_scale.")

    def _run_stage(self, stage: str, following: str | None) -> None:
        state, steps = self.state, self.plan[stage]
        if state.stage != stage:
            self._begin_stage(stage)
        if state.steps < steps.stop:
            self._take_steps(stage, steps)
        self._evaluate()
        state.stage_metrics[stage] = state.metrics
        if following is not None:
            self._save(self.folder.last_checkpoint)  # beginning a stage cannot be saved half-way
            if steps or self.plan[following]:
                self._save(self.folder.stage_checkpoint(stage), with_optimizers=False)

    def _take_steps(self, stage: str, steps: range) -> None:
        state, options = self.state, self.options
        self.task.train()
        first_step = state.steps
        numbers = own_batch_numbers(range(first_step - steps.start, len(steps)), options.accumulate)
        loader = self.batches.load(numbers, self._workers, self.policy.device.type == "cuda")
        with contextlib.closing(loader):
            for number in range(first_step, steps.stop):
                progress = Progress(number, stage, number - steps.start, len(steps))
                self.take_step(loader, progress, measure_memory=number == first_step)
                if number == first_step and steps.stop == self.total_steps:
                    self.policy.warn_of_idle_patterns()
                self._evaluate_if_due()
                if _is_multiple(state.steps, options.checkpoint_every):
                    self._save(self.folder.last_checkpoint)

    def take_step(self, loader: Iterator[Batch], progress: Progress, measure_memory: bool) -> None:
        state = self.state
        asked = time.perf_counter()
        values, hashes = self._next_batches(loader)
        waited = time.perf_counter() - asked
        if not self.task.training:
            self.task.train()
        if self._repair and (progress.stage_step == 0 or self._had_failed):
            why = "on which the run failed" if self._had_failed else "the first"
            self._had_failed = False
            with self._peak.paused():
                self._repair(self.step, values, progress, why)
        if _is_multiple(progress.step + 1, self._shadow_every) and ranks.is_first():
            self._shadow(values, progress)
        with self._measuring_memory() if measure_memory else contextlib.nullcontext():
            result = self._attempt(values, progress)

        state.steps += 1
        state.skipped_steps += not result.finite
        state.skips_in_a_row = 0 if result.finite else state.skips_in_a_row + 1
        state.batches_sha256 = functools.reduce(chain_sha256, hashes, state.batches_sha256)
        state.data_wait_seconds += waited
        state.training_seconds += waited + self._step_seconds[-1]
        self._report(progress, result)

    def _next_batches(self, loader: Iterator[Batch]) -> tuple[list[Any], list[str]]:
        """This rank's micro-batches, and the hashes of all ranks'. Here all ranks stop, or none."""
        values: list[Any] = []

        def load() -> list[str]:
            self.infer.check_for_stop()
            batches = list(itertools.islice(loader, self.options.accumulate))
            values.extend(batch.values for batch in batches)
            return [batch.sha256 for batch in batches]

        return values, list(itertools.chain(*ranks.gather(load)))

    def _step_or_uncompile(self, batches: list[Any], progress: Progress) -> StepResult:
        try:
            return self.step(batches, progress)
        except Exception as error:
            if not self._compiled.names or self.step.is_updating:
                raise
            # Compiled code can raise anything. An error of the task's own will come again.
            self._compiled.give_up(error)
        self.step.buffers.restore()
        return self.step(batches, progress)

    def _attempt(self, batches: list[Any], progress: Progress) -> StepResult:
        started = time.perf_counter()
        with self._changing_state():
            result = self._step_or_uncompile(batches, progress)
            stall = None if result.finite else self._check_for_stall(batches, progress, result)
        if not stall:
            self._step_seconds.append(time.perf_counter() - started)
            return result
        with self._peak.paused():
            if not (self._repair and self._repair(self.step, batches, progress, "which stalls")):
                raise Stalled(stall)
        self.state.skips_in_a_row = 0
        if self.scaler.is_enabled():
            self.scaler.update(new_scale=self.config.precision.initial_scale)
        return self._attempt(batches, progress)

    def _shadow(self, batches: list[Any], progress: Progress) -> None:
        with self._peak.paused():
            shadow = measure_shadow(self.step, batches, progress)
        self.board.add_shadow(progress.step + 1, shadow)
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
        self.display.update(done, sum(result.losses.values()), result.scale, skipped)
        if done in (1, self.options.steps) or done % self.options.log_every == 0:
            rates = self.step.learning_rates(progress)
            self.board.add_step(done, result, rates, skipped, self._step_seconds[-1])

    def _evaluate_if_due(self) -> None:
        steps = self.state.steps
        if self.state.stage is None or (steps and _is_multiple(steps, self.options.eval_every)):
            self._evaluate()

    def _evaluate(self) -> None:
        state, metric = self.state, self.task.primary_metric
        if state.metrics_step == state.steps:
            return
        evaluation = self.infer.evaluate(self.validation, self._workers)
        self.board.add_evaluation(state.steps, evaluation, metric)
        state.metrics, state.metrics_step = evaluation.metrics, state.steps
        if state.stage is None:
            state.initial_metrics = evaluation.metrics
        if metric is None or not evaluation.metrics:
            return
        value, sign = evaluation.metrics[metric], 1 if self.task.higher_is_better else -1
        log.info("After %d steps: %s %.4g", state.steps, metric, value)
        if math.isfinite(value) and (not state.best or sign * value > sign * state.best["value"]):
            state.best = {"step": state.steps, "value": value}
            self._save(self.folder.best_checkpoint, with_optimizers=False)

    def _prepare_stage(self, stage: str) -> None:
        if not self.plan[stage]:
            self.optimizers = {}
            return
        seed, clip_norm = self.config.seed, self.options.clip_norm
        self.batches = stage_batches(self.task, self.config, stage)
        self.optimizers = self.task.optimizers(stage)
        self.step = Step(self.task, self.policy, self.optimizers, self.scaler, seed, clip_norm)

    def _begin_stage(self, stage: str) -> None:
        if len(self.plan) > 1:
            log.info("Stage %s: %d steps.", stage, len(self.plan[stage]))
        with self._changing_state():
            begin_stage(self.infer, self.config.seed, stage)
            self._prepare_stage(stage)
            self.state.stage = stage
            if not self.plan[stage]:  # the state has changed, though the step number has not
                self.state.metrics_step = None

    def _resume(self, checkpoint: Checkpoint) -> None:
        state = self.state
        if state.stage is not None:
            steps = self.plan.get(state.stage)
            if steps is None or not steps.start <= state.steps <= steps.stop:
                raise UserError(
                    f"The checkpoint is at step {state.steps}, in stage {state.stage}, which the "
                    "changed trainer.steps or stage shares put elsewhere."
                )
            restore.restore_optimizers(self.optimizers, self.config, checkpoint)
        if state.failure and "loss_terms" in state.failure:
            log.info("The run had stalled, so the search for a loss scale starts afresh.")
            state.skips_in_a_row = 0
        elif checkpoint.scaler and self.scaler.is_enabled():
            interval = {"growth_interval": self.config.precision.growth_interval}
            self.scaler.load_state_dict(checkpoint.scaler | interval)
        state.failure = None

    def _save_if_whole(self) -> None:
        if self._state_is_whole:
            self._save(self.folder.last_checkpoint)

    def _save(self, path: Path, with_optimizers: bool = True) -> None:
        self.state.compiled, self.state.skipped_files = self._compiled.names, broken_files.reasons()
        if self._step_seconds:
            self.state.step_seconds = statistics.median(self._step_seconds)
        self.state.peak_memory_bytes = self._peak.bytes()
        if not ranks.is_first():
            return
        if path == self.folder.last_checkpoint:
            if self._saved_step != self.state.steps:
                self.folder.keep_last_as_previous()
            self._saved_step = self.state.steps
        Checkpoint(
            config=self.config.to_dict(),
            facts=self.task.facts(),
            model=self.task.state_dict(),
            optimizers=restore.optimizer_states(self.optimizers if with_optimizers else {}),
            scaler=self.scaler.state_dict(),
            state=self.state,
        ).save(path)
        self.board.flush()

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[None]:
        self._state_is_whole = False
        yield
        self._state_is_whole = True

    @contextlib.contextmanager
    def _measuring_memory(self) -> Iterator[None]:
        saved, state = SavedBytes(self.task), self.state
        with saved.measuring():
            yield
        state.activation_bytes = max(state.activation_bytes or 0, saved.activations)
        state.weight_copy_bytes = max(state.weight_copy_bytes or 0, saved.weight_copies)


def _is_multiple(steps: int, period: int) -> bool:
    return period > 0 and steps % period == 0
