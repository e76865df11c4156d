"""The training loop: stages of steps, with evaluations and checkpoints between them."""

import contextlib
import itertools
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import GradientAverager
from amp_zoo.distributed.signals import Interrupted
from amp_zoo.engine import failure, hooks
from amp_zoo.engine.batches import Batch
from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.compiling import Compiled
from amp_zoo.engine.ema import WeightAverage
from amp_zoo.engine.freezing import Frozen
from amp_zoo.engine.hashing import chain_sha256
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.kernels import autotuned_convolutions
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.patience import Patience
from amp_zoo.engine.recomputing import Recomputed
from amp_zoo.engine.resume import record_data_changes, restore_optimizers
from amp_zoo.engine.stages import batch_numbers, begin_stage, plan_run, stage_batches
from amp_zoo.engine.step import Step
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.task import Progress
from amp_zoo.errors import UserError
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState
from amp_zoo.runs.storage import DiskFull

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 8  # at one step, if callbacks keep saying that they have repaired it


class _StoppedEarly(Exception):
    """A callback has called `run.stop()`, or `trainer.patience` is spent."""


class Loop:
    """Trains a task. Constructing it refuses bad settings; only `train` writes to the folder."""

    def __init__(
        self,
        infer: Inference,
        config: RunConfig,
        folder: RunFolder,
        state: RunState,
        resumed: Checkpoint | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self.task, self.policy, self.infer = infer.task, infer.policy, infer
        self.config, self.options = config, config.trainer
        self.folder, self.state, self.callbacks = folder, state, callbacks
        self.plan = plan_run(self.task, self.options, ranks.world_size())
        total_steps = max(steps.stop for steps in self.plan.values())
        self.run = Run(self.task, folder.path, total_steps, state, is_resumed=resumed is not None)
        self.validation = hooks.samples_of(self.task.validation_data(), "validation_data")
        self._sample_counts = {"validation": len(self.validation)}
        self.optimizers = Optimizers(self.task, {})  # each stage has its own
        self.average = WeightAverage(self.task, [], None, state)  # likewise
        self.frozen = Frozen(self.task, self.options.freeze)
        self.recomputed = Recomputed(self.task, self.options.activation_checkpointing)
        self.patience = Patience(
            self.task, self.options, self.plan, state, has_validation=len(self.validation) > 0
        )
        self.loss_scale = LossScale(
            self.policy.device,
            self.policy.precision.scales_loss,
            config.precision.initial_scale,
            config.precision.growth_interval,
        )
        self.compiled = Compiled(self.task, self.policy, self.options, state)
        self._averager: GradientAverager | None = None  # that of the stage's `Step`
        self._can_save = True  # false while a step or a new stage has half changed the task
        self._saved_step = state.steps
        self._step_seconds: deque[float] = deque(maxlen=1000)
        if resumed is not None:
            self._resume(resumed)

    def train(self) -> Exception | None:
        """Train to the last step. Return the error that failed the run, if one did.

        The run is saved however it ends, unless it ends in the middle of a step.
        """
        if ranks.is_main():
            self._prepare_folder()
        with self.started():
            try:
                self._evaluate_if_due()
                with contextlib.suppress(_StoppedEarly):
                    stages = list(self.plan)
                    for stage in stages[stages.index(self.state.stage or stages[0]) :]:
                        self._train_stage(stage)
                    self.state.stopped_early = None  # a stop after the last step is no stop
                self._finish()
            except Interrupted:
                self._save_last()
                raise
            except Exception as error:
                if isinstance(error, UserError) and not self._can_save and self.state.stage is None:
                    raise  # the first stage cannot be set up: bad input, and not a failed run
                self.state.failure = failure.describe_error(error, self.state.steps, self.config)
                if not failure.is_cuda_error(error):  # else the weights are out of reach
                    self._save_after_failure()
                return error
            self._save_last()
            self.average.copy_to_task()  # the task ends with the weights that were scored
            self.run.has_finished = True
        return None

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Wrap and compile the task's modules and start the callbacks, until the block ends."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_averager)
            undo.enter_context(self.frozen.statistics_held())
            undo.enter_context(self.recomputed.applied())
            undo.callback(self.compiled.close)
            self.compiled.start()
            for callback in self.callbacks:
                callback.on_start(self.run)
                undo.callback(callback.on_end, self.run)
            yield

    # Stages

    def _train_stage(self, stage: str) -> None:
        state, steps = self.state, self.plan[stage]
        if state.stage != stage:
            self._begin_stage(stage)
        first_step = state.steps
        if first_step < steps.stop:
            self.task.train()
            remaining = range(first_step - steps.start, len(steps))
            numbers = batch_numbers(remaining, self.options.accumulate)
            loader = self.batches.load(numbers, self.infer.workers, self.infer.pins_memory)
            with contextlib.closing(loader), self.frozen.parameters_held(self.optimizers):
                for number in range(first_step, steps.stop):
                    self.take_step(
                        loader, Progress(number, stage, number - steps.start, len(steps))
                    )
                    if number == first_step and steps.stop == self.run.total_steps:
                        self._warn_of_idle_patterns()
                    self._evaluate_if_due()
                    if is_multiple(state.steps, self.options.checkpoint_every):
                        self._save_last()
        self._end_stage(stage)

    def _warn_of_idle_patterns(self) -> None:
        self.policy.warn_of_idle_patterns()
        if not self.compiled.names:  # calls within a compiled graph are not counted
            self.recomputed.warn_of_idle_patterns()

    def _begin_stage(self, stage: str) -> None:
        self._stop_if_asked(ranks.gather(lambda: self.state.stopped_early))
        if len(self.plan) > 1:
            log.info("Stage %s: %d steps.", stage, len(self.plan[stage]))
        self._can_save = False
        before = {name: x.requires_grad for name, x in self.task.named_parameters()}
        self.average.copy_to_task()  # a stage begins from the weights that were scored
        self.state.ema_total = 0.0
        with self.frozen.warning_if_replaced(stage):
            begin_stage(self.infer, self.config.seed, stage)
        for name, parameter in self.task.named_parameters():  # a state_dict does not hold this
            if parameter.requires_grad != before.get(name):
                self.state.set_requires_grad[name] = parameter.requires_grad
        self.prepare_stage(stage)
        self.state.stage = stage
        if not self.plan[stage]:  # the weights have changed, though the step number has not
            self.state.metrics_step = None
        self._can_save = True

    def prepare_stage(self, stage: str) -> None:
        """Ask the task for the stage's data and optimisers, and build its `Step`."""
        self._close_averager()
        self._sample_counts.pop("training", None)
        if not self.plan[stage]:
            self.optimizers = Optimizers(self.task, {})
            self.average = WeightAverage(self.task, [], None, self.state)
            return
        self.batches = stage_batches(self.task, self.config, stage)
        self._sample_counts["training"] = len(self.batches.samples)
        self.optimizers = Optimizers(self.task, hooks.optimizers_of(self.task.optimizers(stage)))
        trained = self.optimizers.parameters()
        self.average = WeightAverage(self.task, trained, self.options.ema, self.state)
        with self.frozen.parameters_held(self.optimizers):  # so that they are not all-reduced
            self.run.step = Step(
                *(self.task, self.policy, self.optimizers, self.loss_scale, self.config.seed),
                clip_norm=self.options.clip_norm,
                before_backward=self._before_backward,
            )
        self._averager = self.run.step.averager

    def _close_averager(self) -> None:
        if self._averager is not None:
            self._averager.close()

    def _end_stage(self, stage: str) -> None:
        self._evaluate()
        self.state.stage_metrics[stage] = self.state.metrics
        if following := dict(itertools.pairwise(self.plan)).get(stage):
            self._save_last()  # the next stage's beginning cannot be saved half-way
            if self.plan[stage] or self.plan[following]:
                self._save(self.folder.stage_checkpoint(stage), with_optimizers=False)

    def _finish(self) -> None:
        state = self.state
        if state.stopped_early and state.stage is not None:
            self._evaluate()
            state.stage_metrics[state.stage] = state.metrics
        failure.check_last_weights(self.task, state)
        if state.skipped_steps == state.steps > 0:
            log.warning("Every step was skipped. Train longer, or lower precision.initial_scale.")

    # Steps

    def take_step(self, loader: Iterator[Batch], progress: Progress) -> None:
        """Load the micro-batches, take one step, count it, and tell the callbacks."""
        state, run = self.state, self.run
        asked = time.perf_counter()
        batches, fingerprints = self._next_batches(loader)
        waited = time.perf_counter() - asked
        if not self.task.training:
            self.task.train()

        with autotuned_convolutions(self.task.static_shapes and not self.options.deterministic):
            for callback in self.callbacks:
                callback.before_step(run, batches, progress)
            for attempt in itertools.count(1):
                self._can_save = False
                self.compiled.prepare(run.step, batches, progress)
                self.task.logged_values.clear()
                started = time.perf_counter()
                with self.compiled.stepping(progress):
                    result = run.step(batches, progress)
                run.step_seconds = time.perf_counter() - started
                if result.finite or not self._repair_or_fail(batches, progress, result, attempt):
                    break

        if result.finite:
            self.average.update()
        state.steps += 1
        state.skipped_steps += not result.finite
        state.skips_in_a_row = 0 if result.finite else state.skips_in_a_row + 1
        for fingerprint in fingerprints:
            state.batches_sha256 = chain_sha256(state.batches_sha256, fingerprint)
        state.data_wait_seconds += waited
        state.training_seconds += waited + run.step_seconds
        self._step_seconds.append(run.step_seconds)
        self._can_save = True
        is_first_or_last = state.steps in (1, run.total_steps)
        run.is_logged_step = is_first_or_last or is_multiple(state.steps, self.options.log_every)
        run.logged = self.task.logged_values.means() if run.is_logged_step else {}
        for callback in self.callbacks:
            callback.after_step(run, progress, result)

    def _next_batches(self, loader: Iterator[Batch]) -> tuple[list[Any], list[str]]:
        """Return this rank's micro-batches, and the fingerprints of all ranks'.

        This is also where the ranks agree to stop, so that none waits for another in a step.
        """
        batches: list[Batch] = []
        broken_files = self.task.broken_file_log

        def load() -> tuple[list[str], list[str], str | None]:
            self.infer.check_for_stop()
            if not self.state.stopped_early:
                batches.extend(itertools.islice(loader, self.options.accumulate))
            fingerprints = [batch.fingerprint for batch in batches]
            return fingerprints, broken_files.take_unshared(), self.state.stopped_early

        fingerprints, left_out, stop_reasons = zip(*ranks.gather(load), strict=True)
        self._stop_if_asked(stop_reasons)
        broken_files.record(itertools.chain(*left_out))
        return [batch.values for batch in batches], list(itertools.chain(*fingerprints))

    def _stop_if_asked(self, reasons_by_rank: Sequence[str | None]) -> None:
        for reason in filter(None, reasons_by_rank):
            self.state.stopped_early = reason
            log.info("Stopping after %d steps: %s", self.state.steps, reason)
            raise _StoppedEarly

    def _before_backward(self, loss: Tensor) -> None:
        for callback in self.callbacks:
            callback.before_backward(self.run, loss)

    def _repair_or_fail(
        self, batches: list[Any], progress: Progress, result: StepResult, attempt: int
    ) -> bool:
        """Handle a skipped step. Return True to take it again, or False to go on to the next.

        If the run has stalled, and no callback repairs it, raise `Stalled`.
        """
        skips = self.state.skips_in_a_row + 1
        reason = failure.stall_reason(self.task, result, skips, self.run.total_steps)
        if reason is None:
            return False
        self.loss_scale.hold(result.scale)  # so that the checkpoint is of before this step
        stall = failure.explain_stall(reason, self.run.step, batches, progress, result)
        self._can_save = True
        repairs = (callback.on_stall(self.run, batches, progress) for callback in self.callbacks)
        if attempt == _MOST_ATTEMPTS or not any(repairs):
            raise stall
        self.state.skips_in_a_row = 0
        self.loss_scale.restart()
        return True

    # Evaluations

    def _evaluate_if_due(self) -> None:
        steps = self.state.steps
        if self.state.stage is None or (steps and is_multiple(steps, self.options.eval_every)):
            self._evaluate()

    def _evaluate(self) -> None:
        state, metric = self.state, self.task.primary_metric
        if state.metrics_step == state.steps:
            return
        with self.average.swapped_in():
            evaluation = self.infer.evaluate(self.validation)
        state.metrics, state.metrics_step = evaluation.metrics, state.steps
        if state.stage is None:
            state.initial_metrics = evaluation.metrics
        if not evaluation.metrics:
            return
        for callback in self.callbacks:
            callback.after_evaluation(self.run, evaluation)
        if metric is None:
            return
        value, sign = evaluation.metrics[metric], 1 if self.task.higher_is_better else -1
        log.info("After %d steps: %s %.4g", state.steps, metric, value)
        self.patience.record(value)
        if math.isfinite(value) and (not state.best or sign * value > sign * state.best["value"]):
            state.best = {"step": state.steps, "value": value}
            self._save(self.folder.best_checkpoint, with_optimizers=False)

    # Checkpoints

    def _resume(self, checkpoint: Checkpoint) -> None:
        state, total_steps = self.state, self.run.total_steps
        if self.options.epochs is not None and total_steps < state.steps:
            raise UserError(
                f"trainer.epochs={self.options.epochs:g} is {total_steps} steps: "
                f"{state.steps} are already done."
            )
        if state.steps == total_steps and any(
            x["step"] == total_steps for x in state.config_changes
        ):
            state.metrics_step = None  # the closing metrics must be those of the new config
        if state.stage is not None:
            steps = self.plan.get(state.stage)
            if steps is None or not steps.start <= state.steps <= steps.stop:
                raise UserError(
                    f"The checkpoint is at step {state.steps}, in stage {state.stage}. With the "
                    "new trainer.steps, epochs or stages, that step would lie in another stage. "
                    "Keep the old values, or start a new run with checkpoint=."
                )
            for name, requires_grad in state.set_requires_grad.items():
                self.task.get_parameter(name).requires_grad_(requires_grad)
            self.prepare_stage(state.stage)
            restore_optimizers(self.optimizers, self.config, checkpoint)
            if state.ema_total:
                self.average.load(checkpoint.model)
        record_data_changes(self.task, state, self._sample_counts)
        self.patience.stop_if_spent()
        if state.has_stalled:
            log.info("The run had stalled, so the search for a loss scale starts afresh.")
            state.skips_in_a_row = 0
        else:
            self.loss_scale.load_state_dict(checkpoint.scaler)
        state.failure = None

    def _prepare_folder(self) -> None:
        self.folder.summary_file.unlink(missing_ok=True)
        if self.folder.steps_back:  # only now, when nothing can refuse the run any more
            self.folder.step_back()
        self.folder.write_config(self.config)
        if self.run.is_resumed and self.state.best is None:
            self.folder.set_best_aside(self.state.steps)

    def _save_last(self) -> None:
        if not self._can_save:
            return
        if ranks.is_main() and self._saved_step != self.state.steps:
            self.folder.keep_last_as_previous()
        self._saved_step = self.state.steps
        self._save(self.folder.last_checkpoint)

    def _save_after_failure(self) -> None:
        try:
            self._save_last()
        except DiskFull as full:  # the first error is the one that the summary must give
            log.error("%s", full)

    def _save(self, path: Path, with_optimizers: bool = True) -> None:
        state = self.state
        state.skipped_files, state.compiled = self.task.broken_file_log.reasons, self.compiled.names
        state.data_listing = self.task.data_record.stored
        state.sample_counts = dict(self._sample_counts)
        if self._step_seconds:
            state.step_seconds = statistics.median(self._step_seconds)
        for callback in self.callbacks:
            callback.before_save(self.run)
        if ranks.is_main():
            weights, raw_weights = self.average.split(self.task.state_dict())
            Checkpoint(
                config=self.config.to_dict(),
                facts=self.task.facts(),
                model=weights,
                optimizers=self.optimizers.state_dict() if with_optimizers else {},
                scaler=self.loss_scale.state_dict(),
                state=state,
                raw_weights=raw_weights if with_optimizers else {},
            ).save(path)


def is_multiple(steps: int, period: int) -> bool:
    """Return whether something that happens every `period` steps is due. 0 means never."""
    return period > 0 and steps % period == 0
