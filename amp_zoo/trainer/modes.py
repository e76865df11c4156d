"""Set a task up in its precision, run one of the five modes on it, and write the summary."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from amp_zoo.callbacks.metrics_file import write_metrics_file
from amp_zoo.callbacks.standard import standard_callbacks
from amp_zoo.callbacks.tensorboard import write_evaluation
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import broadcast_state
from amp_zoo.distributed.signals import Interrupted, StopRequest
from amp_zoo.engine.callback import Callback
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.loop import Loop
from amp_zoo.engine.resume import data_record, resume, start
from amp_zoo.engine.support import hooks
from amp_zoo.engine.support.failure import describe_error
from amp_zoo.engine.support.kernels import deterministic_kernels
from amp_zoo.engine.support.workers import count_workers
from amp_zoo.engine.task import Task, records_of
from amp_zoo.errors import UserError, require_path
from amp_zoo.export.writing import write_export
from amp_zoo.precision.cpu.small_maps import small_map_kernels
from amp_zoo.precision.devices import find_device, warn_if_no_tensor_cores
from amp_zoo.precision.policy import PRECISIONS, Policy
from amp_zoo.precision.random_state import generators_restored
from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.state import RunState
from amp_zoo.runs.storage import DiskFull
from amp_zoo.trainer.diagnosing import diagnose_run
from amp_zoo.trainer.summary import summarize

log = logging.getLogger(__name__)


def run_mode(
    config: RunConfig,
    folder: RunFolder,
    build_task: Callable[[Checkpoint | None], Task],
    callbacks: Sequence[Callback],
) -> tuple[dict[str, Any], Exception | None]:
    """Run `config.mode` in an opened folder. Return its summary, and the error if it failed."""
    policy, checkpoint, stop = build_policy(config), find_checkpoint(config, folder), StopRequest()
    resumed = checkpoint if _resumes(config, folder) else None
    error: Exception | None = None
    signal = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators_restored(policy.device))
        task = build_task(checkpoint)
        records_of(task).is_untrained = config.mode == "predict" and checkpoint is None
        if records_of(task).is_untrained and not task.predicts_untrained:
            raise UserError(
                f"The network of task={config.task['name']} predicts nothing until it is trained. "
                "Add checkpoint=RUN."
            )
        records_of(task).broken_files = BrokenFiles(config.trainer.skip_broken_files)
        records_of(task).data = data_record(config, checkpoint, resumes=resumed is not None)
        state = resume(task, config, resumed) if resumed else start(task, config, checkpoint)
        cpu_kernels = stack.enter_context(precision_applied(task, policy, config, state))
        stack.enter_context(stop.listening())
        _announce(config, policy)
        workers = count_workers(config.trainer.workers, policy.device)
        infer = Inference(task, policy, stop.check, workers, config.seed)
        try:
            broadcast_state(task)
            if config.mode == "train":
                standard = standard_callbacks(config, infer, had_failed=state.failure is not None)
                loop = Loop(infer, config, folder, state, resumed, [*standard, *callbacks])
                error = loop.train()
            else:
                _OTHER_MODES[config.mode](infer, config, folder, state)
        except Interrupted as interruption:
            signal = interruption.args[0]
        except UserError:
            raise
        except Exception as unexpected:
            error, state.failure = unexpected, describe_error(unexpected, state.steps, config)
        if state.failure:
            ranks.abandon()
            log.error(state.failure["message"])
        summary = summarize(task, policy, config, state, signal, cpu_kernels)
        try:
            return folder.write_summary(summary), error
        except DiskFull as full:  # the results are still returned, and so printed
            log.error("%s", full)
            failure = state.failure or describe_error(full, state.steps, config)
            return summary | {"status": "failed", "failure": failure}, error or full


def build_policy(config: RunConfig) -> Policy:
    """Find this rank's device, and return the config's precision on it."""
    precision, name = config.precision, config.precision.name
    if config.mode == "diagnose" and not PRECISIONS[name].autocast_dtype:
        name = "amp_naive" if name == "half" else "amp"
        log.warning("precision=%s has no autocast, so %s is diagnosed.", precision.name, name)
    if config.mode == "export":
        return Policy("fp32", torch.device("cpu"))
    device = find_device(ranks.local_device(config.device))
    if PRECISIONS[name].half_dtype:
        warn_if_no_tensor_cores(device)
    return Policy(name, device, precision.backend, precision.keep_fp32)


def find_checkpoint(config: RunConfig, folder: RunFolder) -> Checkpoint | None:
    """Load the folder's own checkpoint if training resumes there, or else `config.checkpoint`."""
    if folder.steps_back:
        return Checkpoint.load(folder.previous_checkpoint)
    if _resumes(config, folder):
        return Checkpoint.load(folder.path)
    return Checkpoint.load(config.checkpoint) if config.checkpoint else None


def _resumes(config: RunConfig, folder: RunFolder) -> bool:
    is_saved = folder.last_checkpoint.exists() or folder.previous_checkpoint.exists()
    return config.mode == "train" and is_saved


@contextlib.contextmanager
def precision_applied(
    task: Task, policy: Policy, config: RunConfig, state: RunState
) -> Iterator[list[str]]:
    """Choose the kernels and apply the fp32 set, for a block. Yield the CPU kernels replaced."""
    with contextlib.ExitStack() as stack:
        cpu_kernels = []
        if config.precision.small_map_kernels and config.precision.backend != "native":
            cpu_kernels = stack.enter_context(small_map_kernels(task, policy.device))
        # An fp32 export's graph must not hold the set's casts. One in fp16 applies the set itself.
        fp32_set = () if config.mode == "export" else task.keep_fp32
        stack.enter_context(policy.applied_to(task, fp32_set))
        stack.enter_context(deterministic_kernels(config.trainer.deterministic))
        if policy.precision.autocast_dtype:
            repaired = [name for repair in state.repairs for name in repair["keep_fp32"]]
            policy.keep_in_fp32([name for name in repaired if name not in policy.keep_fp32])
        yield cpu_kernels


def _announce(config: RunConfig, policy: Policy) -> None:
    count = ranks.world_size()
    where = policy.device if count == 1 else f"{count} × {policy.device.type}"
    precision = config.export.precision if config.mode == "export" else policy.name
    line = f"{config.mode}: {config.task['name']} in {precision} on {where}"
    line += ", emulating CUDA's numerics." if policy.backend == "emulated" else "."
    if policy.precision.autocast_dtype:
        line += f" Kept in fp32: {', '.join(policy.keep_fp32) or 'nothing'}."
    log.info("%s", line)


def _evaluate(infer: Inference, config: RunConfig, folder: RunFolder, state: RunState) -> None:
    evaluation = infer.evaluate(hooks.samples_of(infer.task.validation_data(), "validation_data"))
    if not evaluation.metrics:
        raise UserError("There is no validation data to evaluate on.")
    state.metrics, state.metrics_step = evaluation.metrics, state.steps
    state.primary_metric = infer.task.primary_metric
    if ranks.is_main():
        with SummaryWriter(str(folder.path)) as writer:
            write_evaluation(writer, evaluation, state.primary_metric, state.steps)
        write_metrics_file(folder, evaluation, state)


@torch.no_grad()
def _predict(infer: Inference, config: RunConfig, folder: RunFolder, state: RunState) -> None:
    records_of(infer.task).predict = config.predict
    count = infer.task.predict(require_path(config.input, "input"), folder.predictions, infer)
    log.info("Wrote %d predictions.", count)


def _export(infer: Inference, config: RunConfig, folder: RunFolder, state: RunState) -> None:
    repaired = [name for repair in state.repairs for name in repair["keep_fp32"]]
    write_export(infer.task, infer, config.export, folder, [*config.precision.keep_fp32, *repaired])


_OTHER_MODES = {
    "evaluate": _evaluate,
    "predict": _predict,
    "diagnose": diagnose_run,
    "export": _export,
}
