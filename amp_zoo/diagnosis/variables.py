"""Find what a `loss_fn` can reach, so that it can be saved before `loss_fn` changes it."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 5, 1000, 50_000  # a closure may hold a whole dataset
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_LEAVES = (Tensor, str, bytes, int, float, type, types.ModuleType, types.NoneType)


def variables_of(function: Any) -> dict[str, Any]:
    """Return the objects that a function refers to, by the names that it uses for them."""
    if isinstance(function, functools.partial):
        arguments = {f"argument {number}": x for number, x in enumerate(function.args)}
        return variables_of(function.func) | function.keywords | arguments
    owner = function.__self__ if inspect.ismethod(function) else function
    variables = {f"self.{name}": x for name, x in _attributes(owner).items()}
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return variables
    code, global_names = function.__code__, function.__globals__
    variables |= {name: global_names[name] for name in _names(code) if name in global_names}
    positional = reversed(code.co_varnames[: code.co_argcount])
    variables |= dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            variables[name] = cell.cell_contents
    return variables


def modules_within(values: Iterable[Any]) -> Iterator[nn.Module]:
    """Yield the modules a few levels deep in containers, attributes and functions' variables."""
    waiting = collections.deque((x, 0) for x in values)
    seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay theirs
    while waiting and len(seen) < _MOST_OBJECTS:
        value, depth = waiting.popleft()
        # Not isinstance, which would wake a lazy proxy.
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen[id(value)] = value
        if issubclass(type(value), nn.Module):
            yield value
        if depth < _DEPTH and len(waiting) < _MOST_OBJECTS:
            waiting.extend((x, depth + 1) for x in itertools.islice(_held(value), _MOST_ITEMS))


def _held(value: Any) -> Iterator[Any]:
    """Yield what an object holds, without running any of its own code."""
    if issubclass(type(value), _FUNCTIONS):
        yield from variables_of(value).values()
        return
    yield from _attributes(value).values()
    if issubclass(type(value), dict):
        yield from dict.values(value)
    for container in _CONTAINERS:
        if issubclass(type(value), container):
            yield from container.__iter__(value)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the global names of some code, and of the lambdas and generators in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
