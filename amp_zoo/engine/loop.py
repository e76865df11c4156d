"""The training loop: stages, steps, evaluations and checkpoints, until the run ends."""

import contextlib
import itertools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from torch.optim import Optimizer

from amp_zoo import broken_files
from amp_zoo.engine import failure, ranks, restore
from amp_zoo.engine.board import Board
from amp_zoo.engine.checkpoint import Checkpoint, RunState
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.examination import Repairer
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.run_folder import RunFolder
from amp_zoo.engine.signals import Interrupted
from amp_zoo.engine.stages import begin_stage, own_batch_numbers, plan_stages, stage_batches
from amp_zoo.engine.stepper import Stepper, is_multiple
from amp_zoo.engine.task import Progress
from amp_zoo.engine.terminal import ProgressDisplay
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)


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
        self.stepper = Stepper(infer, config, state, repair)
        self.validation = self.task.validation_data()
        self.total_steps = max(steps.stop for steps in self.plan.values())
        self.optimizers: Mapping[str, Optimizer] = {}
        self._prepare_stage(state.stage if state.stage in self.plan else next(iter(self.plan)))
        self._resumed, self._saved_step = resumed is not None, state.steps
        if resumed is not None:
            self._resume(resumed)

    def run(self) -> None:
        """Train to the last step, or until `Interrupted`. A failure is left in the state.

        Whatever ends the run, the state is saved if it is whole.
        """
        state = self.state
        if ranks.is_first():
            self._prepare_folder()
        self.board = Board(self.folder.path, state.steps if self._resumed else None)
        self.board.add_hparams(self.config)
        with self.stepper.reporting(self.board, ProgressDisplay(state.steps, self.total_steps)):
            try:
                self._run_stages()
            except failure.Stalled as stall:
                state.failure = stall.args[0]
            except Interrupted:
                self._save_if_whole()
                raise
            except Exception as error:
                state.failure = failure.describe_error(error, state.steps, self.config)
                if failure.is_cuda_error(error):
                    return  # the weights are out of reach
            self._save_if_whole()

    def _prepare_folder(self) -> None:
        self.folder.summary_file.unlink(missing_ok=True)
        if self.folder.steps_back:  # only now, when nothing can refuse the run any more
            self.folder.step_back()
        self.folder.write_config(self.config)
        best = self.folder.best_checkpoint
        if self._resumed and self.state.best is None and best.exists():
            best.replace(best.with_stem(f"best-before-step-{self.state.steps}"))

    def _run_stages(self) -> None:
        state, stages = self.state, list(self.plan)
        self._evaluate_if_due()
        remaining = stages[stages.index(state.stage) if state.stage else 0 :]
        for stage, following in itertools.zip_longest(remaining, remaining[1:]):
            self._run_stage(stage, following)
        if ruined := failure.check_last_weights(self.task, state):
            raise failure.Stalled(ruined)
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
        loader = self.batches.load(numbers, self.infer.workers, self.policy.device.type == "cuda")
        with contextlib.closing(loader):
            for number in range(first_step, steps.stop):
                progress = Progress(number, stage, number - steps.start, len(steps))
                self.stepper.take(loader, progress, measure_memory=number == first_step)
                if number == first_step and steps.stop == self.total_steps:
                    self.policy.warn_of_idle_patterns()
                self._evaluate_if_due()
                if is_multiple(state.steps, options.checkpoint_every):
                    self._save(self.folder.last_checkpoint)

    def _evaluate_if_due(self) -> None:
        steps = self.state.steps
        if self.state.stage is None or (steps and is_multiple(steps, self.options.eval_every)):
            self._evaluate()

    def _evaluate(self) -> None:
        state, metric = self.state, self.task.primary_metric
        if state.metrics_step == state.steps:
            return
        evaluation = self.infer.evaluate(self.validation)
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
        self.batches = stage_batches(self.task, self.config, stage)
        self.stepper.prepare(stage)
        self.optimizers = self.stepper.step.optimizers

    def _begin_stage(self, stage: str) -> None:
        if len(self.plan) > 1:
            log.info("Stage %s: %d steps.", stage, len(self.plan[stage]))
        with self.stepper.changing_state():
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
        elif checkpoint.scaler and self.stepper.scaler.is_enabled():
            interval = {"growth_interval": self.config.precision.growth_interval}
            self.stepper.scaler.load_state_dict(checkpoint.scaler | interval)
        state.failure = None

    def _save_if_whole(self) -> None:
        if self.stepper.state_is_whole:
            self._save(self.folder.last_checkpoint)

    def _save(self, path: Path, with_optimizers: bool = True) -> None:
        self.stepper.record_costs()
        self.state.skipped_files = broken_files.reasons()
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
            scaler=self.stepper.scaler.state_dict(),
            state=self.state,
        ).save(path)
        self.board.flush()
