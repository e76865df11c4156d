"""The training loop: stages of steps, with evaluations and checkpoints between them.

`saving.py` writes the checkpoints, and `resume.py` decides whether a run can go on from one.
"""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import GradientAverager
from amp_zoo.distributed.signals import Interrupted
from amp_zoo.engine.batches import Batch
from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.options.compiling import Compiled
from amp_zoo.engine.options.ema import WeightAverage
from amp_zoo.engine.options.freezing import Frozen
from amp_zoo.engine.options.patience import Patience
from amp_zoo.engine.options.recomputing import Recomputed
from amp_zoo.engine.resume import check_plan
from amp_zoo.engine.saving import Saver
from amp_zoo.engine.stages import (
    batch_numbers,
    begin_stage,
    evaluation_period,
    plan_run,
    stage_batches,
)
from amp_zoo.engine.step import Step
from amp_zoo.engine.step_result import StepResult
from amp_zoo.engine.support import failure, hooks
from amp_zoo.engine.support.hashing import chain_sha256
from amp_zoo.engine.support.kernels import autotuned_convolutions
from amp_zoo.engine.task import records_of
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState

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
        self.state, self.callbacks = state, callbacks
        self.plan = plan_run(self.task, self.options, ranks.world_size())
        total_steps = max(steps.stop for steps in self.plan.values())
        self.run = Run(self.task, folder.path, total_steps, state, is_resumed=resumed is not None)
        self.validation = hooks.samples_of(self.task.validation_data(), "validation_data")
        self.frozen = Frozen(self.task, self.options.freeze)
        self.recomputed = Recomputed(self.task, self.options.activation_checkpointing)
        scored = len(self.validation)
        cost = scored * getattr(self.validation, "cost", 1)
        self.eval_every = evaluation_period(self.options, total_steps, cost, ranks.world_size())
        self.patience = Patience(
            self.task, self.options.patience, self.eval_every, self.plan, state, scored > 0
        )
        self.loss_scale = LossScale(
            self.policy.device,
            self.policy.precision.scales_loss,
            config.precision.initial_scale,
            config.precision.growth_interval,
        )
        self.compiled = Compiled(self.task, self.policy, self.options, state)
        self._averager: GradientAverager | None = None  # that of the stage's `Step`
        self.saver = Saver(self.run, config, folder, self.loss_scale, self.compiled, callbacks)
        self.saver.sample_counts["validation"] = scored
        self._set_optimizers({}, sample_count=0)  # each stage has its own
        if resumed is not None:
            check_plan(state, self.plan, self.options)
            if state.stage is not None:
                self.prepare_stage(state.stage)
            self.saver.restore(resumed)
            self.patience.stop_if_spent()

    def train(self) -> Exception | None:
        """Train to the last step. Return the error that failed the run, if one did.

        The run is saved however it ends, unless it ends in the middle of a step.
        """
        self.saver.prepare_folder()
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
                self.saver.save_last()
                raise
            except Exception as error:
                is_setting_up = self.state.stage is None and not self.saver.can_save
                if isinstance(error, UserError) and is_setting_up:
                    raise  # the first stage cannot be set up: bad input, and not a failed run
                self.state.failure = failure.describe_error(error, self.state.steps, self.config)
                if not failure.is_cuda_error(error):  # else the weights are out of reach
                    self.saver.save_after_failure()
                return error
            self.saver.save_last()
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
                        self.saver.save_last()
        self._end_stage(stage)

    def _warn_of_idle_patterns(self) -> None:
        self.policy.warn_of_idle_patterns()
        if not self.compiled.names:  # calls within a compiled graph are not counted
            self.recomputed.warn_of_idle_patterns()

    def _begin_stage(self, stage: str) -> None:
        self._stop_if_asked(ranks.gather(lambda: self.state.stopped_early))
        if len(self.plan) > 1:
            log.info("Stage %s: %d steps.", stage, len(self.plan[stage]))
        self.saver.can_save = False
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
        self.saver.can_save = True

    def prepare_stage(self, stage: str) -> None:
        """Ask the task for the stage's data and optimisers, and build its `Step`."""
        self._close_averager()
        if not self.plan[stage]:
            self._set_optimizers({}, sample_count=0)
            return
        self.batches = stage_batches(self.task, self.config, stage)
        by_name = hooks.optimizers_of(self.task.optimizers(stage))
        self._set_optimizers(by_name, len(self.batches.samples))
        with self.frozen.parameters_held(self.optimizers):  # so that they are not all-reduced
            self.run.step = Step(
                *(self.task, self.policy, self.optimizers, self.loss_scale, self.config.seed),
                clip_norm=self.options.clip_norm,
                before_backward=self._before_backward,
            )
        self._averager = self.run.step.averager

    def _set_optimizers(self, by_name: Mapping[str, Optimizer], sample_count: int) -> None:
        self.optimizers = Optimizers(self.task, by_name)
        trained = self.optimizers.parameters()
        decay = self.options.ema if by_name else None
        self.average = WeightAverage(self.task, trained, decay, self.state)
        self.saver.set_stage(self.optimizers, self.average, sample_count)

    def _close_averager(self) -> None:
        if self._averager is not None:
            self._averager.close()

    def _end_stage(self, stage: str) -> None:
        self._evaluate()
        self.state.stage_metrics[stage] = self.state.metrics
        if following := dict(itertools.pairwise(self.plan)).get(stage):
            self.saver.save_last()  # the next stage's beginning cannot be saved half-way
            if self.plan[stage] or self.plan[following]:
                self.saver.save_after_stage(stage)

    def _finish(self) -> None:
        state = self.state
        if state.stopped_early and state.stage is not None:
            self._evaluate()
            state.stage_metrics[state.stage] = state.metrics
        failure.check_last_weights(self.task, state)
        if state.skipped_steps == state.steps > 0:
            log.warning("Every step was skipped. Train longer, or lower precision.initial_scale.")
        else:
            self._warn_if_no_better()

    def _warn_if_no_better(self) -> None:
        state, metric = self.state, self.task.primary_metric
        if metric not in state.initial_metrics or metric not in state.metrics or not state.steps:
            return
        first, last = state.initial_metrics[metric], state.metrics[metric]
        if self.options.patience and state.best:  # the result is then best.pt
            last = state.best["value"]
        is_better = last > first if self.task.higher_is_better else last < first
        if math.isfinite(first) and not is_better:
            log.warning(
                "The run ends no better than it began: %s went from %.4g to %.4g in %d steps. "
                "Train longer, or check the learning rate and the data.",
                *(metric, first, last, state.steps),
            )

    # Steps

    def take_step(self, loader: Iterator[Batch], progress: Progress) -> None:
        """Load the micro-batches, take one step, count it, and tell the callbacks."""
        state, run = self.state, self.run
        asked = time.perf_counter()
        batches, fingerprints = self._next_batches(loader)
        waited = time.perf_counter() - asked
        if not self.task.training:
            self.task.train()

        autotunes = self.task.static_shapes and not self.options.deterministic
        with autotuned_convolutions(autotunes):
            for callback in self.callbacks:
                callback.before_step(run, batches, progress)
            for attempt in itertools.count(1):
                self.saver.can_save = False
                self.compiled.prepare(run.step, batches, progress)
                records_of(self.task).logged.clear()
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
        self.saver.step_seconds.append(run.step_seconds)
        is_first_or_last = state.steps in (1, run.total_steps)
        run.is_logged_step = is_first_or_last or is_multiple(state.steps, self.options.log_every)
        run.logged = records_of(self.task).logged.means() if run.is_logged_step else {}
        # Only now: if a rank dies in that gathering, the step is not logged, and must be redone.
        self.saver.can_save = True
        for callback in self.callbacks:
            callback.after_step(run, progress, result)

    def _next_batches(self, loader: Iterator[Batch]) -> tuple[list[Any], list[str]]:
        """Return this rank's micro-batches, and the fingerprints of all ranks'.

        This is also where the ranks agree to stop, so that none waits for another in a step.
        """
        batches: list[Batch] = []
        broken_files = records_of(self.task).broken_files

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
        self.saver.can_save = True
        repairs = (callback.on_stall(self.run, batches, progress) for callback in self.callbacks)
        if attempt == _MOST_ATTEMPTS or not any(repairs):
            raise stall
        self.state.skips_in_a_row = 0
        self.loss_scale.restart()
        return True

    # Evaluations

    def _evaluate_if_due(self) -> None:
        steps = self.state.steps
        if self.state.stage is None or (steps and is_multiple(steps, self.eval_every)):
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
            self.saver.save_best()


def is_multiple(steps: int, period: int) -> bool:
    """Return whether something that happens every `period` steps is due. 0 means never."""
    return period > 0 and steps % period == 0
