"""The fp32 set: named modules that run with autocast off and their half inputs upcast.

While a module is in a set, its class is swapped for a subclass with another `__call__`, as
`torch.nn.utils.parametrize` does. Hooks would be simpler, but `torch.compile` does not notice a
hook that is added later, and cannot trace one that switches autocast. It does check classes.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import nn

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


@dataclasses.dataclass(eq=False)
class _Membership:
    """One module's place in one set. The module holds it, in its `_fp32_memberships`."""

    device_type: str
    watches_checkpointing: bool
    in_forward: bool = True
    in_backward: bool = True
    has_run: bool = False
    may_be_recomputed: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # so that a copy of the model leaves the set together with the original

    def claim_call(self) -> bool:
        """Return whether the call that is starting runs in fp32, and note it if so."""
        if not self.in_forward:
            # Activation checkpointing calls modules again in backward, with autocast back on.
            is_autocast = self.in_backward and torch.is_autocast_enabled(self.device_type)
            return is_autocast and torch_private.IN_BACKWARD
        self.has_run = True
        if self.watches_checkpointing and torch_private.MAY_BE_RECOMPUTED:
            self.may_be_recomputed = True
        return True


@functools.cache  # one subclass for each class, or every new set would make torch.compile recompile
def _fp32_class(plain_class: Any) -> Any:
    """Return the subclass of a module's class whose calls obey the module's fp32 sets."""

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        claims = [x for x in getattr(module, "_fp32_memberships", ()) if x.claim_call()]
        if not claims:
            return plain_class.__call__(module, *args, **kwargs)
        with torch.autocast(claims[0].device_type, enabled=False):
            return plain_class.__call__(module, *upcast(args), **upcast(kwargs))

    members = {"__call__": call, "__module__": plain_class.__module__, "_plain_class": plain_class}
    if plain_class.__reduce__ is object.__reduce__:
        members["__reduce_ex__"] = _pickle_as_plain
        members["__deepcopy__"] = getattr(plain_class, "__deepcopy__", _copy_with_memberships)
    if becomes := getattr(plain_class, "cls_to_become", None):  # a lazy module swaps its class too
        members["cls_to_become"] = _fp32_class(becomes)
    return type(plain_class)(plain_class.__name__, (plain_class,), members)


def _pickle_as_plain(module: Any, protocol: int) -> Any:
    """Let `torch.save(model)` write the module as it is outside the set."""
    state = {name: x for name, x in module.__getstate__().items() if name != "_fp32_memberships"}
    return object.__new__, (module._plain_class,), state


def _copy_with_memberships(module: Any, memo: dict[int, Any]) -> Any:
    """Let a deep copy, such as an EMA teacher, stay in the set."""
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin


def _set_memberships(module: nn.Module, memberships: tuple[_Membership, ...]) -> None:
    own_class: Any = type(module)
    if memberships:
        vars(module)["_fp32_memberships"] = memberships
        if not hasattr(own_class, "_plain_class"):
            object.__setattr__(module, "__class__", _fp32_class(own_class))
    else:
        vars(module).pop("_fp32_memberships", None)
        object.__setattr__(module, "__class__", vars(own_class).get("_plain_class", own_class))


class Fp32Set:
    """Keeps the modules that match `patterns` in fp32, from construction until `remove()`.

    No parameter is renamed. Sets can overlap, and be removed in any order. With
    `watch_checkpointing`, `end_forward` knows whether backward will call the modules again.
    """

    def __init__(
        self,
        model: nn.Module,
        patterns: Iterable[str],
        device_type: str,
        watch_checkpointing: bool = False,
    ) -> None:
        matches = match_modules(model, patterns)
        # Weak, so that a set which outlives its block does not keep a model alive.
        self._members: weakref.WeakKeyDictionary[nn.Module, _Membership] = (
            weakref.WeakKeyDictionary()
        )
        for module in {module for found in matches.values() for module in found}:
            membership = self._members[module] = _Membership(device_type, watch_checkpointing)
            _set_memberships(module, (*getattr(module, "_fp32_memberships", ()), membership))
        self._by_pattern = {
            pattern: [self._members[module] for module in found]
            for pattern, found in matches.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Give each module its own class back, unless another set holds it too."""
        while self._members:
            module, own = self._members.popitem()
            own.in_forward = own.in_backward = False
            others = [x for x in getattr(module, "_fp32_memberships", ()) if x is not own]
            _set_memberships(module, tuple(others))

    def end_forward(self) -> bool:
        """From now on, act only when backward recomputes a module. Return whether it may."""
        for membership in self._members.values():
            membership.in_forward = False
        return any(membership.may_be_recomputed for membership in self._members.values())

    def never_ran(self) -> list[str]:
        """Return the patterns that have protected nothing, as none of their modules was called."""
        return [
            pattern
            for pattern, memberships in self._by_pattern.items()
            if not any(membership.has_run for membership in memberships)
        ]


def idle_warning(pattern: str) -> str:
    return (
        f"keep_fp32: '{pattern}' protected nothing, because its forward() never ran. "
        "Name the layers inside it, or those that feed it."
    )
