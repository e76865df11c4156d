"""Look through the user's objects, without running any of their code."""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_LEAVES = (Tensor, str, bytes, int, float, type, types.ModuleType, types.NoneType)


def crawl(
    variables: Iterable[tuple[str, Any]], depth: int, most_items: int, is_public: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield some named objects and then what they hold, each with a name like "self.nets['a']".

    Args:
        variables: The names and objects to start from.
        depth: How many levels to go down.
        most_items: Of each container, as one may hold a whole data set.
        is_public: Whether to keep to what the name would give if the user typed it. That leaves
            out private attributes, sets, and the variables that functions close over.
    """
    waiting = collections.deque((name, value, 0) for name, value in variables)
    seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay theirs
    while waiting:
        name, value, level = waiting.popleft()
        if id(value) in seen or is_a(value, _LEAVES):
            continue
        seen[id(value)] = value
        yield name, value
        if level < depth and len(seen) + len(waiting) < 50 * most_items + 5000:
            members = itertools.islice(_members(value, is_public), most_items)
            waiting.extend((name + suffix, x, level + 1) for suffix, x in members)


def is_a(value: Any, kind: Any) -> bool:
    """Return what `isinstance` would, without waking a lazy proxy."""
    return issubclass(type(value), kind)


def variables_of(function: Any) -> dict[str, Any]:
    """Return the objects that a function refers to, by the names that it uses for them."""
    if isinstance(function, functools.partial):
        arguments = {f"argument {number}": x for number, x in enumerate(function.args)}
        return variables_of(function.func) | function.keywords | arguments
    owner = function.__self__ if inspect.ismethod(function) else function
    variables = {f"self.{name}": x for name, x in attributes_of(owner).items()}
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


def _members(value: Any, is_public: bool) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, each with what to write after the object's name to get it."""
    if is_a(value, _FUNCTIONS):
        held = {} if is_public else variables_of(value)
        yield from ((f" ({name})", x) for name, x in held.items())
        return
    for name, item in attributes_of(value).items():
        if not (is_a(item, _LEAVES) or (is_public and str(name).startswith("_"))):
            yield f".{name}", item
    if is_a(value, dict):
        for key, item in dict.items(value):
            if is_a(key, str | int) or not is_public:
                yield f"[{key!r}]" if is_a(key, str | int) else "[...]", item
    for container in _CONTAINERS[:2] if is_public else _CONTAINERS:
        if is_a(value, container):
            yield from ((f"[{n}]", x) for n, x in enumerate(container.__iter__(value)))


def attributes_of(value: Any) -> dict[str, Any]:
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
