"""The fields of `summary.json`. Users read them, so none may be renamed or removed.

docs/configuration.md explains the main ones, and `summarize` the rest.
"""

import importlib.metadata
import platform
from typing import Any

import torch

from amp_zoo.engine.support.failure import is_cuda_error
from amp_zoo.engine.support.hashing import tensors_sha256
from amp_zoo.engine.task import Task, records_of
from amp_zoo.precision.policy import Policy
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.state import RunState


def summarize(
    task: Task,
    policy: Policy,
    config: RunConfig,
    state: RunState,
    signal: str | None,
    cpu_kernels: list[str],
) -> dict[str, Any]:
    """Return the summary of a run that has ended."""
    device = policy.device
    on_gpu = device.type == "cuda"
    return {
        "task": config.task["name"],
        "precision": policy.name,
        "backend": policy.backend,
        "seed": config.seed,
        "mode": config.mode,
        # How it ended
        "status": "failed" if state.failure else "interrupted" if signal else "finished",
        "failure": state.failure,
        "signal": signal,  # the one that interrupted it
        "stopped_early": state.stopped_early,  # the reason that patience or a callback gave
        "steps": state.steps,
        "skipped_steps": state.skipped_steps,
        "early_warnings": state.early_warnings,  # each with its step and text
        # The unreadable files, each with its reason.
        "skipped_files": records_of(task).broken_files.reasons,
        # Its scores
        "primary_metric": state.primary_metric,
        "higher_is_better": task.higher_is_better,
        "initial_metrics": state.initial_metrics,
        "metrics": state.metrics,
        "metrics_step": state.metrics_step,  # the step whose weights `metrics` are of
        "best": state.best,
        "stages": [{"name": name, "metrics": x} for name, x in state.stage_metrics.items()],
        # Its costs
        "step_seconds": state.step_seconds,  # the median of the last 1000, without loading
        "training_seconds": state.training_seconds,  # in steps, with the waits for data
        "data_wait_seconds": state.data_wait_seconds,
        "activation_bytes": state.activation_bytes,  # saved for backward, by the largest graph
        "weight_copy_bytes": state.weight_copy_bytes,  # autocast's half copies, counted apart
        "peak_memory_bytes": state.peak_memory_bytes,
        # How it was run
        "keep_fp32": policy.keep_fp32,  # the fp32 set in force
        "repairs": state.repairs,  # what `precision.repair` added: step, keep_fp32, findings
        "compiled": state.compiled,  # the modules and methods
        "recompilations": state.recompilations,  # the steps that compiled something again
        "skipped_cuda_graphs": state.skipped_cuda_graphs,  # those that torch declined to record
        "small_map_kernels": cpu_kernels,  # the CPU kernels that were replaced
        "ranks": state.ranks,  # the number of processes
        # Keys and files that changed on resume, with the step.
        "config_changes": state.config_changes,
        "pretrained": state.pretrained,
        "facts": task.facts(),
        "batches_sha256": state.batches_sha256,  # of all training batches
        "batches_sha256_at": state.batches_sha256_at,  # with patience, that at each evaluation
        "initial_weights_sha256": state.initial_weights_sha256,  # in fp32_nudged, before the nudge
        "weights_sha256": _weights_sha256(task),  # of the last weights; null after a CUDA error
        "hardware": {
            "device": str(device),
            "name": torch.cuda.get_device_name(device) if on_gpu else platform.machine(),
            "threads": torch.get_num_threads(),
        },
        "versions": {
            "python": platform.python_version(),
            **{name: _version(name) for name in ("amp_zoo", "torch", "torchvision")},
        },
    }


def _weights_sha256(task: Task) -> str | None:
    """Hash the weights, or return None if a CUDA error has put them out of reach."""
    try:
        return tensors_sha256(task.state_dict())
    except RuntimeError as error:
        if is_cuda_error(error):
            return None
        raise


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a checkout that was never installed
        return None
