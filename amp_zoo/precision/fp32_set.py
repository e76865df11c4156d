"""The fp32 set: named modules that run with autocast off and their half inputs upcast.

While a module is in a set, its class is swapped for a subclass that wraps its calls, as
`torch.nn.utils.parametrize` does. Hooks would be simpler, but `torch.compile` does not notice a
hook that is added later, and cannot trace one that switches autocast. It does check classes.
The subclass passes for the plain class wherever a model is copied, pickled or scripted.
"""

import copy
import copyreg
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from torch.nn.utils import parametrize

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


@torch.jit.ignore  # or TorchScript would try to compile this class, as a module holds it
@dataclasses.dataclass(eq=False)
class _Membership:
    """One module's place in one set. The module holds it, in its `_fp32_memberships`."""

    device_type: str | None
    watches_checkpointing: bool
    in_forward: bool = True
    in_backward: bool = True
    has_run: bool = False
    may_be_recomputed: bool = False
    # The module and its copies. Weak, so that a set which outlives its block keeps no model alive.
    holders: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the membership with the module's copy, so that both leave the set together."""
        self.holders.update([memo[id(module)] for module in self.holders if id(module) in memo])
        return self

    def claim_call(self) -> bool:
        """Return whether the call that is starting runs in fp32, and note it if so."""
        if not self.in_forward:
            # Activation checkpointing calls modules again in backward, with autocast back on.
            is_autocast = self.in_backward and torch.is_autocast_enabled(self.device_type or "cpu")
            return is_autocast and torch_private.IN_BACKWARD
        self.has_run = True
        if self.watches_checkpointing and torch_private.MAY_BE_RECOMPUTED:
            self.may_be_recomputed = True
        return True


def _copy_into_the_set(module: Any, *memo: dict[int, Any]) -> Any:
    """Copy a module, deeply if there is a `memo`. The copy, such as an EMA, is in the set too."""
    as_plain = super(_Fp32Module, module)
    if own_method := getattr(as_plain, "__deepcopy__" if memo else "__copy__", None):
        twin = own_method(*memo)
    else:  # what the copy module does for a class without such a method
        rebuild = vars(copy)["_reconstruct"]
        twin = rebuild(module, memo[0] if memo else None, *module.__reduce_ex__(4))
    for membership in module._fp32_memberships:
        membership.holders.add(twin)
    _set_memberships(twin, module._fp32_memberships)
    return twin


class _DeepCopyMethod:
    """A `__deepcopy__` that can be found on a module, but not on its class.

    If `parametrize` found one on the class, it would leave out its own, which the module needs.
    """

    def __get__(self, module: Any, owner: type) -> Callable[..., Any]:
        if module is None:
            raise AttributeError("__deepcopy__")
        return functools.partial(_copy_into_the_set, module)


class _Fp32Module:
    """A mixin that runs a module's calls in fp32 while one of its sets is in force."""

    if TYPE_CHECKING:  # TorchScript would read these annotations in place of the plain class's
        _compiled_call_impl: Any
        _fp32_memberships: tuple[_Membership, ...]

    _fp32_memberships = ()
    __copy__ = _copy_into_the_set
    __deepcopy__ = _DeepCopyMethod()

    def __init_subclass__(cls) -> None:
        """Keep this subclass from the plain class's own hook, which may fill a registry."""

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        """nn.Module runs the hooks and `forward` in this method."""
        return self._call_in_fp32(super()._call_impl, args, kwargs)  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if self._compiled_call_impl is None:
            return call(*args, **kwargs)
        return self._call_in_fp32(call, args, kwargs)  # `compile()` kept the plain `_call_impl`

    def _call_in_fp32(self, call: Any, args: Any, kwargs: Any) -> Any:
        claims = [membership for membership in self._fp32_memberships if membership.claim_call()]
        if not claims:
            return call(*args, **kwargs)
        device_type = claims[0].device_type or _autocast_device_type()
        if not torch.is_autocast_enabled(device_type):  # torch.export would record an idle block
            return call(*upcast(args), **upcast(kwargs))
        with torch.autocast(device_type, enabled=False):
            return call(*upcast(args), **upcast(kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Let pickle and `torch.save(model)` write the module as it is outside the set."""
        recipe: Any = super().__reduce_ex__(protocol)
        build, arguments, *state = recipe
        arguments = tuple(_without_the_set(x) for x in arguments)
        if build is vars(copyreg)["__newobj__"]:  # which pickle allows only for the current class
            build = arguments[0].__new__
        return _without_the_set(build), arguments, *(_without_the_set(x) for x in state)


def _autocast_device_type() -> str:
    for device_type in ("cuda", "xpu", "mps"):
        if torch.is_autocast_enabled(device_type):
            return device_type
    return "cpu"


def _without_the_set(value: Any) -> Any:
    """Return a module's class, or the dict of its attributes, as it is outside the set."""
    if isinstance(value, type):
        return _class_for(value, is_kept=False)
    if isinstance(value, dict) and "_fp32_memberships" in value:
        return {name: x for name, x in value.items() if name != "_fp32_memberships"}
    return value


@functools.cache  # one subclass for each class, or every new set would make torch.compile recompile
def _fp32_class(plain_class: Any) -> Any:
    """Return the subclass of a module's class that has the mixin, under the same name."""
    # TorchScript finds a class's source, and the properties to ignore, without looking at bases.
    ignored = getattr(plain_class, "__jit_ignored_attributes__", ())
    repeated = {"__module__", "__doc__", "__firstlineno__", *ignored}
    members = {name: member for name, member in vars(plain_class).items() if name in repeated}
    members |= {"__qualname__": plain_class.__qualname__, "_plain_class": plain_class}
    if becomes := getattr(plain_class, "cls_to_become", None):  # a lazy module swaps its class too
        members["cls_to_become"] = _fp32_class(becomes)
    return type(plain_class)(plain_class.__name__, (_Fp32Module, plain_class), members)


def _set_memberships(module: nn.Module, memberships: tuple[_Membership, ...]) -> None:
    """Give a module its memberships, and the mixin for as long as it has any."""
    vars(module).pop("_fp32_memberships", None)
    if memberships:
        vars(module)["_fp32_memberships"] = memberships
    is_parametrized = parametrize.is_parametrized(module)
    if is_parametrized or isinstance(module, torch.fx.GraphModule):
        # torch gives these a class of their own, which it goes on editing. So its base is swapped.
        type(module).__bases__ = (_class_for(type(module).__bases__[0], bool(memberships)),)
    else:
        object.__setattr__(module, "__class__", _class_for(type(module), bool(memberships)))
    if is_parametrized:  # torch.compile does not notice another base, but it does notice this
        _set_memberships(module.get_submodule("parametrizations"), memberships)


def _class_for(current: Any, is_kept: bool) -> Any:
    plain = vars(current).get("_plain_class", current)
    return _fp32_class(plain) if is_kept else plain


class Fp32Set:
    """Keeps the modules that match `patterns` in fp32, from construction until `remove()`.

    No parameter is renamed. Sets can overlap, and be removed in any order. With
    `watch_checkpointing`, `end_forward` knows whether backward will call the modules again.
    A `device_type` of None is whichever has autocast on, for a model that may yet be moved.
    """

    def __init__(
        self,
        model: nn.Module,
        patterns: Iterable[str],
        device_type: str | None,
        watch_checkpointing: bool = False,
    ) -> None:
        matches = match_modules(model, patterns)
        by_module: dict[nn.Module, _Membership] = {}
        for module in {module for modules in matches.values() for module in modules}:
            membership = by_module[module] = _Membership(device_type, watch_checkpointing)
            membership.holders.add(module)
            _set_memberships(module, (*getattr(module, "_fp32_memberships", ()), membership))
        self._memberships = list(by_module.values())
        self._removal_callbacks: list[Callable[[], None]] = []
        self._by_pattern = {
            pattern: [by_module[module] for module in modules]
            for pattern, modules in matches.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Give each module its own class back, unless another set holds it too."""
        while self._memberships:
            membership = self._memberships.pop()
            membership.in_forward = membership.in_backward = False
            for module in membership.holders:
                others = getattr(module, "_fp32_memberships", ())
                _set_memberships(module, tuple(x for x in others if x is not membership))
        while self._removal_callbacks:
            self._removal_callbacks.pop()()

    def on_removal(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the set is removed."""
        self._removal_callbacks.append(callback)

    def end_forward(self) -> bool:
        """Stop acting, except on modules that activation checkpointing recomputes in backward.

        Return whether a kept module ran under checkpointing, so that the set is still needed.
        """
        for membership in self._memberships:
            membership.in_forward = False
        return any(membership.may_be_recomputed for membership in self._memberships)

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
