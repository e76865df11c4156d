"""Find what the script calls its objects, by looking through the variables of its frames."""

import collections
import dataclasses
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from amp_zoo.check.callers import users_frames
from amp_zoo.diagnosis.source import Line

_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 2, 32, 5000
_MOST_SEARCHES = 200  # a script may build a module anew in every step
_LEAVES = (Tensor, str, bytes, int, float, type, types.ModuleType, types.FunctionType)


def name_of(target: Any, default: str) -> str:
    """Return an expression for `target` in the running code, like "self.scaler", or `default`."""
    return next((name for name, value in _variables() if value is target), default)


@dataclasses.dataclass(frozen=True)
class Owner:
    """A variable of the script that holds a module."""

    name: str
    module: weakref.ref[nn.Module]


class ModuleNames:
    """Remembers for each module the variable that holds it, or its largest parent.

    Attributes:
        casts: The line that cast a module's weights to half, if one was seen.
        lines: The line that calls a layer, once a replay has shown it.
    """

    def __init__(self) -> None:
        self.casts: weakref.WeakKeyDictionary[nn.Module, Line] = weakref.WeakKeyDictionary()
        self.lines: weakref.WeakKeyDictionary[nn.Module, Line] = weakref.WeakKeyDictionary()
        self._owners: weakref.WeakKeyDictionary[nn.Module, Owner] = weakref.WeakKeyDictionary()
        self._searches = 0

    def learn(self, module: nn.Module) -> None:
        """Look a module up. Call it while the code that uses the module is running."""
        if module in self._owners or self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        candidates = [
            (name, value, members)
            for name, value in _variables()
            if issubclass(type(value), nn.Module) and module in (members := set(value.modules()))
        ]
        name, parent, members = max(
            candidates,
            key=lambda x: (len(x[2]), x[0] != "self"),
            default=(type(module).__name__, module, {module}),
        )
        self._owners.update(dict.fromkeys(members, Owner(name, weakref.ref(parent))))

    def owner_of(self, module: nn.Module) -> tuple[str, nn.Module]:
        """Return the variable that holds a module or its parent, and that variable's value."""
        owner = self._owners.get(module)
        parent = owner.module() if owner else None
        if owner and parent is not None and any(x is module for x in parent.modules()):
            return owner.name, parent
        return type(module).__name__, module

    def full_name(self, module: nn.Module) -> str:
        """Return a name like "model.encoder.0"."""
        variable, parent = self.owner_of(module)
        path = next(name for name, x in parent.named_modules() if x is module)
        return f"{variable}.{path}" if path else variable


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the user's variables, the innermost frame's first, and then what those hold."""
    frames = list(users_frames())
    scopes = [x.f_locals for x in frames] + [x.f_globals for x in frames]
    waiting = collections.deque(
        (name, value, 0)
        for scope in {id(x): x for x in scopes}.values()
        for name, value in list(scope.items())
        if not name.startswith("_")  # a notebook keeps its outputs under such names
    )
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value, depth = waiting.popleft()
        yield name, value
        # Not isinstance, which would wake a lazy proxy.
        if depth < _DEPTH and id(value) not in seen and not issubclass(type(value), _LEAVES):
            seen.add(id(value))
            waiting.extend((name + suffix, x, depth + 1) for suffix, x in _members(value))


def _members(value: Any) -> list[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return [(f"[{index}]", x) for index, x in enumerate(value[:_MOST_ITEMS])]
    if issubclass(type(value), dict):
        items = dict.items(value) if dict.__len__(value) <= _MOST_ITEMS else ()
        return [(f"[{key!r}]", x) for key, x in items if isinstance(key, str | int)]
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return []
    return [(f".{name}", x) for name, x in attributes.items() if not str(name).startswith("_")]
