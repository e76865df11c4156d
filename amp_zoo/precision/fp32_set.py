"""The fp32 set: named modules that run with autocast off and their half inputs upcast."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from amp_zoo.errors import UserError, nearest
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import upcast


def match_modules(model: nn.Module, patterns: Iterable[str]) -> dict[str, list[nn.Module]]:
    """Map each module name or glob to its modules. One that matches nothing is an error."""
    matches: dict[str, list[nn.Module]] = {pattern: [] for pattern in patterns}
    modules = dict(model.named_modules(remove_duplicate=False)) if matches else {}
    for pattern, found in matches.items():
        found += [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not found:
            raise UserError(f"keep_fp32: '{pattern}' matches no module.{nearest(pattern, modules)}")
    return matches


class Fp32Set:
    """Hooks on the matching modules, from construction to `remove()`. Renames no parameter."""

    def __init__(self, model: nn.Module, patterns: Iterable[str], device_type: str) -> None:
        matches = match_modules(model, patterns)
        self._device_type = device_type
        # Ids, not modules: the hooks must not keep a model alive.
        self._ids = {pattern: set(map(id, found)) for pattern, found in matches.items()}
        self._ran: set[int] = set()
        self._outer_autocast: list[bool] = []
        self._handles: list[RemovableHandle] = []
        self.in_forward = True
        self.needed_in_backward = False
        for module in {module for found in matches.values() for module in found}:
            self._handles += [
                module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True),
                module.register_forward_hook(self._leave, always_call=True),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def never_ran(self) -> list[str]:
        """The patterns that have protected nothing so far, as no `forward` of theirs was called."""
        return [pattern for pattern, ids in self._ids.items() if not ids & self._ran]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # so that the hooks on a copy of the model fall idle together with ours

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        autocast_on = torch.is_autocast_enabled(self._device_type)
        self._outer_autocast.append(autocast_on)
        recomputing = autocast_on and torch_private.in_backward()
        if not self._handles or not (self.in_forward or recomputing):
            return None
        self._ran.add(id(module))
        self.needed_in_backward |= torch_private.may_be_recomputed()
        torch.set_autocast_enabled(self._device_type, False)
        return upcast(args), upcast(kwargs)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._outer_autocast:  # empty if an earlier hook raised before ours ran
            torch.set_autocast_enabled(self._device_type, self._outer_autocast.pop())


def idle_warning(pattern: str) -> str:
    return (
        f"keep_fp32: '{pattern}' protected nothing, because its forward() never ran. "
        "Name the layers inside it, or those that feed it."
    )
