"""Real PyTorch trainers on one mixed-precision (AMP) engine. Only these names are public.

- `watch`, `diagnose`, `autocast` and `keep_fp32` work on any model, in a training loop of your own.
- `Trainer` trains a `Task`, and calls each `Callback` as it goes.
- `load` opens a trained run, to predict with it.
- The rest are the types of their hooks, and `UserError`, which reports bad input.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amp_zoo.check.watcher import watch
    from amp_zoo.diagnosis.diagnose import diagnose
    from amp_zoo.engine.callback import Callback, Run
    from amp_zoo.engine.inference import Evaluation
    from amp_zoo.engine.step_result import StepResult
    from amp_zoo.engine.task import Task
    from amp_zoo.engine.task_types import Infer, Losses, Part, Predictor, Progress, Samples
    from amp_zoo.errors import UserError
    from amp_zoo.loading.model import load
    from amp_zoo.precision.user_autocast import autocast, keep_fp32
    from amp_zoo.trainer.trainer import Trainer

__all__ = [
    "Callback",
    "Evaluation",
    "Infer",
    "Losses",
    "Part",
    "Predictor",
    "Progress",
    "Run",
    "Samples",
    "StepResult",
    "Task",
    "Trainer",
    "UserError",
    "autocast",
    "diagnose",
    "keep_fp32",
    "load",
    "watch",
]

# Each is imported on first use, so that `--help` and config errors do not wait for torch.
_MODULES = {
    "Callback": "amp_zoo.engine.callback",
    "Evaluation": "amp_zoo.engine.inference",
    "Infer": "amp_zoo.engine.task_types",
    "Losses": "amp_zoo.engine.task_types",
    "Part": "amp_zoo.engine.task_types",
    "Predictor": "amp_zoo.engine.task_types",
    "Progress": "amp_zoo.engine.task_types",
    "Run": "amp_zoo.engine.callback",
    "Samples": "amp_zoo.engine.task_types",
    "StepResult": "amp_zoo.engine.step_result",
    "Task": "amp_zoo.engine.task",
    "Trainer": "amp_zoo.trainer.trainer",
    "UserError": "amp_zoo.errors",
    "autocast": "amp_zoo.precision.user_autocast",
    "diagnose": "amp_zoo.diagnosis.diagnose",
    "keep_fp32": "amp_zoo.precision.user_autocast",
    "load": "amp_zoo.loading.model",
    "watch": "amp_zoo.check.watcher",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'amp_zoo' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
