"""The fields of `summary.json`. Users read them, so none may be renamed or removed."""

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
    """Return the summary of a run that has ended. docs/configuration.md explains each field."""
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
        "signal": signal,
        "stopped_early": state.stopped_early,
        "steps": state.steps,
        "skipped_steps": state.skipped_steps,
        "early_warnings": state.early_warnings,
        "skipped_files": records_of(task).broken_files.reasons,
        # Its scores
        "primary_metric": state.primary_metric,
        "higher_is_better": task.higher_is_better,
        "initial_metrics": state.initial_metrics,
        "metrics": state.metrics,
        "metrics_step": state.metrics_step,
        "best": state.best,
        "stages": [{"name": name, "metrics": x} for name, x in state.stage_metrics.items()],
        # Its costs
        "step_seconds": state.step_seconds,
        "training_seconds": state.training_seconds,
        "data_wait_seconds": state.data_wait_seconds,
        "activation_bytes": state.activation_bytes,
        "weight_copy_bytes": state.weight_copy_bytes,
        "peak_memory_bytes": state.peak_memory_bytes,
        # How it was run
        "keep_fp32": policy.keep_fp32,
        "repairs": state.repairs,
        "compiled": state.compiled,
        "recompilations": state.recompilations,
        "skipped_cuda_graphs": state.skipped_cuda_graphs,
        "small_map_kernels": cpu_kernels,
        "ranks": state.ranks,
        "config_changes": state.config_changes,
        "pretrained": state.pretrained,
        "facts": task.facts(),
        "batches_sha256": state.batches_sha256,
        "batches_sha256_at": state.batches_sha256_at,
        "initial_weights_sha256": state.initial_weights_sha256,
        "weights_sha256": _weights_sha256(task),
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
