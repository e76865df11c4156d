"""Wrap functions for the rest of the process, those of a library as soon as it is imported."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from amp_zoo.check.runner.inside import link

Handler = Callable[..., Any]  # called as `handler(stock, *args, **kwargs)`

_waiting: dict[str, list[tuple[str, Handler]]] = {}  # by the name of the module


def wrap(target: str, handler: Handler) -> None:
    """Let `handler` answer the calls of "module:function" or "module:Class.method".

    A target that the installed version of its library does not have is skipped.
    """
    module, name = target.split(":")
    if module in sys.modules:
        _wrap_now(sys.modules[module], name, handler)
        return
    if not _waiting:
        sys.meta_path.insert(0, _ImportWatcher())
    _waiting.setdefault(module, []).append((name, handler))


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """Return an argument that is given by position or by name, or None."""
    return args[position] if position < len(args) else kwargs.get(name)


def _wrap_now(module: types.ModuleType, name: str, handler: Handler) -> None:
    *path, attribute = name.split(".")
    owner: Any = module
    for part in path:
        owner = getattr(owner, part, None)
    stock = getattr(owner, attribute, None) if owner is not None else None
    if stock is None:
        return

    @functools.wraps(stock, updated=() if isinstance(stock, type) else ("__dict__",))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(stock, *args, **kwargs)

    if not isinstance(owner, type):
        is_built_in = isinstance(stock, types.BuiltinFunctionType)
        setattr(owner, attribute, _BuiltIn(wrapper, module, name) if is_built_in else wrapper)
        # shutil looks a function up in these sets, to see which arguments it takes.
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if is_built_in and stock in supported:
                supported.add(getattr(owner, attribute))
        return
    try:
        setattr(owner, attribute, wrapper)
    except TypeError:  # a class that is written in C may not be changed
        try:
            subclass = _StandsForBase(owner.__name__, (owner,), {attribute: wrapper})
        except TypeError:
            text = f"What {module.__name__}.{name} writes is not protected in this version."
            link.ask("note", text=text)
        else:
            setattr(module, path[-1], subclass)


class _BuiltIn:
    """A wrapper that, like a built-in function, does not become a method in a class's body."""

    def __init__(self, wrapper: Callable[..., Any], module: types.ModuleType, name: str) -> None:
        functools.update_wrapper(self, wrapper)
        self._wrapper, self._name, self.__module__ = wrapper, name, module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class _StandsForBase(type):
    """The type of a subclass that replaces its base, and counts the base's instances as its own."""

    def __instancecheck__(cls, instance: Any) -> bool:
        base = cls.__mro__[1]
        if isinstance(base, _StandsForBase):  # the script's own subclass
            return super().__instancecheck__(instance)
        return isinstance(instance, base)


class _ImportWatcher:
    """Wraps a module's functions once its code has run, before any other module can import them."""

    def find_spec(self, name: str, *args: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        others = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        spec = next(filter(None, (x.find_spec(name, *args) for x in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._stock
        self._stock.exec_module(module)
        for attribute, handler in _waiting[name]:
            # Some packages put another object in their own place.
            _wrap_now(sys.modules.get(name, module), attribute, handler)
