"""Keep the names that `Task` gained after the first release from colliding with a user's own.

A task of that time may well have a submodule called `predictor`, or a buffer called `log`. Python
would find our class attribute first, and torch would refuse to register the buffer.
"""

import functools
import inspect
import logging
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from amp_zoo.precision.torch_private import member_tables

log = logging.getLogger(__name__)

T = TypeVar("T")


class _GivesWay:
    """A descriptor that returns a module's own member of its name, or else `default`."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self.default
        for table in member_tables(module):
            if self._name in table:
                return table[self._name]
        return self.default_for(module)

    def default_for(self, module: nn.Module) -> Any:
        if isinstance(self.default, property):
            return self.default.__get__(module)
        # Not a bound method: `torch.compile` would rebuild that by its name, and so end up here.
        return functools.partial(self.default, module) if callable(self.default) else self.default


def gives_way(default: T) -> T:
    """Mark a class attribute, method or property as one whose name a user's task may take."""
    return cast(T, _GivesWay(default))


class LaterNames(nn.Module):
    """A module that can register a parameter, buffer or submodule under a name that gives way."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        _make_room(self, name, member_tables(self)[0])
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        _make_room(self, name, member_tables(self)[1])
        super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        _make_room(self, name, member_tables(self)[2])
        super().add_module(name, module)


def _make_room(module: nn.Module, name: str, table: dict[str, Any]) -> None:
    """torch refuses the name of an existing attribute, unless it is in `table` already."""
    if isinstance(inspect.getattr_static(module, name, None), _GivesWay):
        table.setdefault(name, None)


def hook(task: nn.Module, name: str) -> Any:
    """Return a later hook or setting of a task, or its default if the name means something else.

    The engine reads them all through this, so that it never calls a submodule of the same name.
    """
    return _default(task, name) if _is_taken(task, name) else getattr(task, name)


def warn_if_taken(task: nn.Module, *names: str) -> None:
    """Warn of each hook that is not called, in case its user meant it to be."""
    for name in names:
        if _is_taken(task, name):
            log.warning("The task's %s is not a method, so the engine does not call it.", name)


def _is_taken(task: nn.Module, name: str) -> bool:
    own = getattr(task, name)
    return isinstance(own, nn.Module | Tensor) or callable(own) != callable(_default(task, name))


def _default(task: nn.Module, name: str) -> Any:
    attributes = (vars(kind).get(name) for kind in type(task).__mro__)
    return next(x for x in attributes if isinstance(x, _GivesWay)).default_for(task)
