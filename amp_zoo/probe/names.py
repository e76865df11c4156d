"""Find what the script calls its objects, by looking through the variables of its frames."""

import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from amp_zoo.probe.calls import is_inside
from amp_zoo.probe.frames import Line, users_frames, variables_in
from amp_zoo.probe.objects import attributes_of, crawl, is_a

_DEPTH, _MOST_ITEMS = 2, 128
_MOST_SEARCHES = 200  # a script may build a module anew in every step


def name_of(target: Any, default: str) -> str:
    """Return an expression for `target` in the running code, like "self.scaler", or `default`."""
    own = (variables_in(x).get("self") for x in users_frames()[:1])
    private = [(f"self.{k}", x) for y in own for k, x in attributes_of(y).items()]
    return next((name for name, x in chain(_variables(), private) if x is target), default)


class Variable(NamedTuple):
    """A variable of the script that holds a module."""

    name: str  # like "self.nets.tail"; the names of its layers begin with that
    expression: str  # like "self.nets['tail']"
    module: nn.Module
    homes: Sequence[tuple[str, Line]]  # its `homes_of`, when it first ran


class ModuleNames:
    """Names each module by the variable that holds it or its largest parent: "model.head"."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._variables: dict[str, tuple[str, weakref.ref[nn.Module], Any]] = {}
        self._searches = 0

    def __getitem__(self, module: nn.Module) -> str:
        return self._names.get(module) or type(module).__name__

    def learn(self, module: nn.Module) -> str | None:
        """Return a module's name. Call it while the code that uses the module is running.

        A module that no variable holds has none, unless it has weights.
        """
        if module not in self._names:
            self._names[module] = None
            has_weights = next(module.parameters(), None) is not None
            if has_weights or self._searches < _MOST_SEARCHES:
                self._searches += 1
                self._search(module, has_weights)
        return self._names[module]

    def variables(self) -> list[Variable]:
        return [
            Variable(name, expression, module, homes)
            for name, (expression, reference, homes) in self._variables.items()
            if (module := reference()) is not None
        ]

    def variable_of(self, name: str | None) -> Variable | None:
        """Return the variable that holds the module of that name, or a parent of it."""
        return next((x for x in self.variables() if is_inside(name, x.name)), None)

    def _search(self, module: nn.Module, has_weights: bool) -> None:
        candidates = [
            (name, value, len(members))
            for name, value in _variables()
            if is_a(value, nn.Module) and module in (members := set(value.modules()))
        ]
        if not (candidates or has_weights):
            return
        expression, parent, _ = max(
            candidates,
            key=lambda x: (x[2], x[0] != "self"),
            default=(type(module).__name__, module, 0),
        )
        others = {x.module: x.name for x in self.variables()}
        if (name := others.get(parent)) is None:
            name = re.sub(r"\W+", ".", expression).strip(".")
            while any(is_inside(name, x) or is_inside(x, name) for x in others.values()):
                name = name.replace(".", "_") + "_"
            self._variables[name] = expression, weakref.ref(parent), homes_of(parent)
        self._names.update((x, path) for path, x in parent.named_modules(prefix=name))


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the user's variables, the innermost frame's first, and then what those hold."""
    frames = users_frames()
    return _reachable(
        [*map(variables_in, frames), *{id(x.f_globals): x.f_globals for x in frames}.values()]
    )


def homes_of(module: nn.Module) -> list[tuple[str, Line]]:
    """Return a module's name and the line in each user's frame that has it, outermost first."""
    homes = []
    for frame in reversed(users_frames()):
        names = (name for name, x in _reachable([variables_in(frame)]) if x is module)
        if name := next(names, None):
            homes.append((name, Line(frame.f_code.co_filename, frame.f_lineno)))
    return homes


def _reachable(scopes: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    variables = [
        (name, value)
        for scope in scopes
        for name, value in list(scope.items())
        if not name.startswith("_")  # a notebook keeps its outputs under such names
    ]
    return crawl(variables, _DEPTH, _MOST_ITEMS, is_public=True)
