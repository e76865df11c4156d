"""`trainer.freeze`: keep the parameters and BatchNorm statistics of named modules as they are."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.options.modules import forward_wrapped, matching
from amp_zoo.engine.support.hashing import tensors_sha256
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class Frozen:
    """The modules and single parameters of a task that `patterns` name."""

    def __init__(self, task: nn.Module, patterns: Sequence[str]) -> None:
        named: dict[str, nn.Module | nn.Parameter] = {
            **dict(task.named_modules(remove_duplicate=False)),
            **dict(task.named_parameters(remove_duplicate=False)),
        }
        found = [x for y in patterns for x in matching(task, named, y, "trainer.freeze").values()]
        modules = {inner for x in found if isinstance(x, nn.Module) for inner in x.modules()}
        self._parameters = {x for x in found if isinstance(x, nn.Parameter)}
        self._parameters |= {x for module in modules for x in module.parameters(recurse=False)}
        self._norms = [x for x in modules if isinstance(x, _NORMS) and x.track_running_stats]
        if patterns:
            log.info(
                "Frozen: %d of %d parameters, and the statistics of %d normalisation layers.",
                sum(x.numel() for x in self._parameters),
                sum(x.numel() for x in task.parameters()),
                len(self._norms),
            )

    @contextlib.contextmanager
    def statistics_held(self) -> Iterator[None]:
        """Make the norms use their running statistics, whichever mode the task puts them in."""
        with contextlib.ExitStack() as undo:
            for norm in self._norms:
                undo.enter_context(forward_wrapped(norm, _in_eval_mode))
            yield

    @contextlib.contextmanager
    def parameters_held(self, optimizers: Optimizers) -> Iterator[None]:
        """Turn `requires_grad` off for a block.

        The parameters stay in their optimisers, which pass over those without a gradient. So a
        resumed run may freeze others.
        """
        if not self._parameters:
            yield
            return
        with contextlib.ExitStack() as undo:
            for parameter in self._parameters:
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            if not any(parameter.requires_grad for parameter in optimizers.parameters()):
                raise UserError("trainer.freeze leaves no parameter to train.")
            for optimizer in optimizers.values():
                if isinstance(optimizer, Optimizer):
                    undo.enter_context(optimizer.register_step_pre_hook(self._drop_gradients))
            yield

    def _drop_gradients(self, *hook_arguments: Any) -> None:
        """A task may turn `requires_grad` on again, as a GAN's does for its critic."""
        for parameter in self._parameters:
            parameter.grad = None

    @contextlib.contextmanager
    def warning_if_replaced(self, stage: str) -> Iterator[None]:
        """Wrap the beginning of a stage, in which a task may load other weights."""
        before = tensors_sha256(list(self._parameters))
        yield
        if tensors_sha256(list(self._parameters)) != before:
            log.warning("Stage %s has replaced frozen weights. The new ones are frozen.", stage)


def _in_eval_mode(
    norm: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    was_training, norm.training = norm.training, False
    try:
        return forward(*args, **kwargs)
    finally:
        norm.training = was_training
