"""The modes: each takes a task and an opened folder, and writes a summary."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import torch

from amp_zoo import broken_files
from amp_zoo.engine import ranks, restore
from amp_zoo.engine.board import Board
from amp_zoo.engine.checkpoint import Checkpoint, RunState
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.determinism import deterministic_kernels
from amp_zoo.engine.examination import Diagnoser, Repairer, diagnose_next_step
from amp_zoo.engine.failure import describe_error
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.loop import Loop
from amp_zoo.engine.replicas import copy_state_from_first
from amp_zoo.engine.run_folder import RunFolder
from amp_zoo.engine.signals import Interrupted, StopRequest
from amp_zoo.engine.small_maps import small_maps_as_products
from amp_zoo.engine.storage import atomic_write
from amp_zoo.engine.summary import summarize
from amp_zoo.engine.task import Task
from amp_zoo.engine.workers import count_workers
from amp_zoo.errors import UserError, require_path
from amp_zoo.precision.devices import find_device, warn_if_no_tensor_cores
from amp_zoo.precision.policy import PRECISIONS, Policy

log = logging.getLogger(__name__)


def build_policy(config: RunConfig) -> Policy:
    precision, name = config.precision, config.precision.name
    if config.mode == "diagnose" and not PRECISIONS[name].autocast_dtype:
        name = "amp_naive" if name == "half" else "amp"
        log.warning("precision=%s has no autocast to diagnose, so %s is.", precision.name, name)
    if config.mode == "export":
        return Policy("fp32", torch.device("cpu"))
    device = find_device(ranks.own_device(config.device))
    if PRECISIONS[name].half_dtype:
        warn_if_no_tensor_cores(device)
    return Policy(name, device, precision.backend, precision.keep_fp32)


def _goes_on(config: RunConfig, folder: RunFolder) -> bool:
    saved = folder.last_checkpoint.exists() or folder.previous_checkpoint.exists()
    return config.mode == "train" and saved


def find_checkpoint(config: RunConfig, folder: RunFolder) -> Checkpoint | None:
    """The folder's own checkpoint if training goes on there, else the one that the config names."""
    if folder.steps_back:
        return Checkpoint.load(folder.previous_checkpoint)
    if _goes_on(config, folder):
        return Checkpoint.load(folder.path)
    return Checkpoint.load(config.checkpoint) if config.checkpoint else None


@dataclasses.dataclass(frozen=True)
class Run:
    task: Task
    policy: Policy
    config: RunConfig
    folder: RunFolder
    checkpoint: Checkpoint | None
    diagnoser: Diagnoser

    def execute(self) -> dict[str, Any]:
        stop, config, status, signal = StopRequest(), self.config, "finished", None
        workers = count_workers(config.trainer.workers, self.policy.device)
        infer = Inference(self.task, self.policy, stop.check, workers, config.seed)
        resumed = self.checkpoint if _goes_on(config, self.folder) else None
        if resumed:
            state = restore.resume(self.task, config, resumed)
        else:
            state = restore.start(self.task, config, self.checkpoint)
        with self._precision_applied(state), stop.listening():
            try:
                copy_state_from_first(self.task)
                if config.mode == "train":
                    repairer = self._repairer(infer, state)
                    Loop(infer, config, self.folder, state, resumed, repairer).run()
                elif config.mode == "evaluate":
                    self._evaluate(infer, state)
                elif config.mode == "diagnose":
                    self._diagnose(infer, state)
                elif config.mode == "export":
                    self._export()
                else:
                    self._predict(infer)
            except Interrupted as interruption:
                status, signal = "interrupted", interruption.args[0]
            except UserError:
                raise
            except Exception as error:
                state.failure = describe_error(error, state.steps, config)
            if state.failure:
                status = "failed"
                ranks.abandon()
                log.error(state.failure["message"])
            state.skipped_files = broken_files.reasons()
            summary = summarize(status, self.task, self.policy, config, state)
            return self.folder.write_summary(summary | {"signal": signal})

    @contextlib.contextmanager
    def _precision_applied(self, state: RunState) -> Iterator[None]:
        policy = self.policy
        with (
            small_maps_as_products(self.task, policy.device),
            policy.applied_to(self.task, self.task.keep_fp32),
            deterministic_kernels(self.config.trainer.deterministic),
        ):
            if policy.precision.autocast_dtype:
                repaired = [name for repair in state.repairs for name in repair["keep_fp32"]]
                policy.keep_in_fp32([name for name in repaired if name not in policy.keep_fp32])
            where = (
                policy.device if ranks.count() == 1 else f"{ranks.count()} × {policy.device.type}"
            )
            emulated = ", emulating CUDA's numerics" if policy.backend == "emulated" else ""
            kept = f" Kept in fp32: {', '.join(policy.keep_fp32) or 'nothing'}."
            log.info(
                "%s: %s in %s on %s%s.%s",
                *(self.config.mode, self.config.task["name"], policy.name, where, emulated),
                kept if policy.precision.autocast_dtype else "",
            )
            yield

    def _evaluate(self, infer: Inference, state: RunState) -> None:
        evaluation = infer.evaluate(self.task.validation_data())
        if not evaluation.metrics:
            raise UserError("There is no validation data to evaluate on.")
        state.metrics, state.metrics_step = evaluation.metrics, state.steps
        state.primary_metric = self.task.primary_metric
        with contextlib.closing(Board(self.folder.path)) as board:
            board.add_evaluation(state.steps, evaluation, state.primary_metric)

    def _repairer(self, infer: Inference, state: RunState) -> Repairer | None:
        if not self.config.precision.repair:
            return None
        if not self.policy.precision.autocast_dtype:
            log.info("precision=%s has no autocast, so no fp32 set to repair.", self.policy.name)
            return None
        return Repairer(self.diagnoser, infer, state)

    def _diagnose(self, infer: Inference, state: RunState) -> None:
        number, diagnosis = diagnose_next_step(self.diagnoser, infer, self.config, state)
        self.folder.write_diagnosis({"step": number, **diagnosis.to_dict()}, diagnosis.table())
        log.info("\n%s", diagnosis)

    def _predict(self, infer: Inference) -> None:
        source = require_path(self.config.input, "input")
        with torch.no_grad():
            count = self.task.predict(source, self.folder.predictions, infer)
        log.info("Wrote %d predictions.", count)

    def _export(self) -> None:
        weights = self.task.exported().state_dict().items()
        plain = {name: x.contiguous() for name, x in weights if isinstance(x, torch.Tensor)}
        with atomic_write(self.folder.weights_file) as file:
            torch.save(plain, file)
