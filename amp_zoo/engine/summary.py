"""The content of `summary.json`."""

import importlib.metadata
import platform
from typing import Any

import torch

from amp_zoo.engine.checkpoint import RunState
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.failure import is_cuda_error
from amp_zoo.engine.hashing import tensors_sha256
from amp_zoo.engine.task import Task
from amp_zoo.precision.policy import Policy

_LOOP_ONLY = ("stage", "skips_in_a_row", "stage_metrics")


def summarize(
    status: str, task: Task, policy: Policy, config: RunConfig, state: RunState
) -> dict[str, Any]:
    device = policy.device
    on_gpu = device.type == "cuda"
    return {
        "task": config.task["name"],
        "precision": policy.name,
        "backend": policy.backend,
        "seed": config.seed,
        "status": status,
        "mode": config.mode,
        **{name: value for name, value in vars(state).items() if name not in _LOOP_ONLY},
        "higher_is_better": task.higher_is_better,
        "stages": [
            {"name": name, "metrics": scores} for name, scores in state.stage_metrics.items()
        ],
        "weights_sha256": _weights_sha256(task),
        "keep_fp32": policy.keep_fp32,
        "facts": task.facts(),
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
    """None if a CUDA error has put the weights out of reach."""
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
