"""Real PyTorch trainers on one mixed-precision engine. Only these names are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amp_zoo.diagnosis.diagnose import diagnose
    from amp_zoo.engine.task import Task
    from amp_zoo.precision.user_autocast import autocast
    from amp_zoo.trainer import Trainer

__all__ = ["Task", "Trainer", "autocast", "diagnose"]

# Loaded on first use, so that `--help` and config errors do not wait for torch.
_MODULES = {
    "Task": "amp_zoo.engine.task",
    "Trainer": "amp_zoo.trainer",
    "autocast": "amp_zoo.precision.user_autocast",
    "diagnose": "amp_zoo.diagnosis.diagnose",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'amp_zoo' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
