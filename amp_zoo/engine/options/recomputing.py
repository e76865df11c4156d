"""`trainer.activation_checkpointing`: recompute named modules in backward, to save memory.

Name a network's blocks, and not all of it: a module that is run again holds all its activations at
once. It must not change its inputs in place, or draw from NumPy's or Python's generators. The
summary's `activation_bytes` then leaves out its inputs and its second pass.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from amp_zoo.engine.options.modules import forward_wrapped, matching
from amp_zoo.errors import UserError
from amp_zoo.precision.torch_private import buffer_table

log = logging.getLogger(__name__)

_KEY = "trainer.activation_checkpointing"

_State = dict[nn.Module, tuple[bool, dict[str, Tensor | None]]]  # `training`, and the buffers


class Recomputed:
    """The modules of a task that `patterns` name. Of nested ones, only the outermost counts."""

    def __init__(self, task: nn.Module, patterns: Sequence[str]) -> None:
        self._by_pattern = {pattern: _callable_modules(task, pattern) for pattern in patterns}
        chosen = set().union(*self._by_pattern.values())
        inside = {inner for module in chosen for inner in module.modules() if inner is not module}
        self._modules = chosen - inside
        self._called: set[nn.Module] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Checkpoint the modules for a block."""

        def forward(module: nn.Module, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return plain(*args, **kwargs)
            if torch.compiler.is_compiling():  # the compiler recomputes from its own graph
                return checkpoint(lambda *x: plain(*x, **kwargs), *args, use_reentrant=False)
            self._called.add(module)
            return checkpoint(_repeatable(module, plain), kwargs, *args, use_reentrant=False)

        with contextlib.ExitStack() as undo:
            for module in self._modules:
                undo.enter_context(forward_wrapped(module, forward))
            yield

    def warn_of_idle_patterns(self) -> None:
        """Warn of each pattern whose modules have not been called with gradients on."""
        covered = {inner for module in self._called for inner in module.modules()}
        for pattern, modules in self._by_pattern.items():
            if not modules & covered:
                log.warning("%s: '%s' has saved nothing, as no step has called it.", _KEY, pattern)


def _callable_modules(task: nn.Module, pattern: str) -> set[nn.Module]:
    found = matching(task, dict(task.named_modules(remove_duplicate=False)), pattern, _KEY).values()
    if modules := {x for x in found if type(x).forward is not nn.Module.forward}:
        return modules
    raise UserError(f"{_KEY}: '{pattern}' has no forward(). Name what it holds: '{pattern}.*'.")


def _repeatable(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return `forward` for one use, such that backward repeats it exactly and leaves no trace.

    torch's `checkpoint` restores only autocast and the random numbers. BatchNorm would update its
    statistics twice, and a task may have changed a layer's mode before backward.
    """
    before, is_first = _with_copied_buffers(_state_of(module)), True

    def call(kwargs: dict[str, Any], *args: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            return forward(*args, **kwargs)
        now = _state_of(module)
        _set_state(_with_copied_buffers(before))
        try:
            return forward(*args, **kwargs)
        finally:
            _set_state(now)

    return call


def _state_of(module: nn.Module) -> _State:
    return {x: (x.training, dict(buffer_table(x))) for x in module.modules()}


def _with_copied_buffers(state: _State) -> _State:
    return {
        module: (training, {k: None if x is None else x.clone() for k, x in buffers.items()})
        for module, (training, buffers) in state.items()
    }


def _set_state(state: _State) -> None:
    for module, (training, buffers) in state.items():
        module.training = training
        buffer_table(module).clear()
        buffer_table(module).update(buffers)
