"""Keep the names that `Task` gained after the first release from colliding with a user's own.

A task of that time may well have a submodule called `predictor`, or a buffer called `log`. Python
would find our class attribute first, and torch would refuse to register the buffer.
"""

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
        for table in () if module is None else member_tables(module):
            if self._name in table:
                return table[self._name]
        return self.bound_default(module, owner)

    def bound_default(self, module: nn.Module | None, owner: type | None) -> Any:
        bind = getattr(self.default, "__get__", None)  # of a method or a property
        return bind(module, owner) if bind else self.default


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
    value = getattr(task, name)
    ours = next(x for c in type(task).__mro__ if isinstance(x := vars(c).get(name), _GivesWay))
    default = ours.bound_default(task, type(task))
    is_member = isinstance(value, nn.Module | Tensor)
    return default if is_member or callable(value) != callable(default) else value


def warn_if_taken(task: nn.Module, *names: str) -> None:
    """Warn of each hook that is not called, in case its user meant it to be."""
    for name in names:
        if hook(task, name) is not (own := getattr(task, name)) and not inspect.ismethod(own):
            log.warning("The task's %s is not a method, so the engine does not call it.", name)
