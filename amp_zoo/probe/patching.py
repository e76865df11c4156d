"""Replace a function of torch for a while, without breaking code that knows the original."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from amp_zoo.precision.torch_private import watching

Stock = Callable[..., Any]  # a function as torch has it
Patch = contextlib.AbstractContextManager[Any]

_INHERITED = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute until the block ends. If someone replaces it in turn, theirs stays."""
    stock = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if stock is _INHERITED else setattr(owner, name, stock)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Let `handler(stock, *args, **kwargs)` answer the calls of a function or method."""
    stock, handlers = getattr(owner, name), [handler]

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # It can outlive the block, in a name that was imported meanwhile.
        return handlers[0](stock, *args, **kwargs) if handlers else stock(*args, **kwargs)

    watching.never_compile_on_its_own(wrapper)
    is_python = isinstance(stock, types.FunctionType)
    try:
        with replaced(owner, name, wrapper if is_python else _LikeBuiltIn(wrapper, stock)):
            yield
    finally:
        handlers.clear()


@contextlib.contextmanager
def with_subclasses(base: type, patches_of: Callable[[type], Iterable[Patch]]) -> Iterator[None]:
    """Patch a class and all its subclasses, also those that are defined before the block ends."""
    with contextlib.ExitStack() as undo:

        def patch(cls: type) -> None:
            for one in patches_of(cls):
                undo.enter_context(one)
            subclasses: list[type] = cls.__subclasses__()
            for subclass in subclasses:
                patch(subclass)

        patch(base)
        undo.enter_context(replaced(base, "__init_subclass__", classmethod(patch)))
        yield


class _LikeBuiltIn:
    """A wrapper that equals the built-in function it wraps.

    Tensor subclasses and `with torch.device(...)` look functions up in tables that were made
    earlier, and TorchScript does so too.
    """

    def __init__(self, wrapper: Callable[..., Any], stock: Any) -> None:
        functools.update_wrapper(self, stock)
        self._wrapper, self._stock = wrapper, stock
        watching.script_as(self, stock)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self._stock, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._stock

    def __hash__(self) -> int:
        return hash(self._stock)

    def __reduce__(self) -> Any:
        return self._stock.__reduce__()
