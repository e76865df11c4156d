"""Patch `torch.autocast`, to send CUDA's blocks to the CPU and to follow each block."""

import ast
import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch

_AUTOCAST_STATE_FUNCTIONS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


@contextlib.contextmanager
def cuda_autocast_means_cpu() -> Iterator[None]:
    """Make `autocast("cuda", ...)` and `custom_fwd(device_type="cuda")` act on CPU autocast."""
    module = torch.amp.autocast_mode
    stock_init, stock_cast = module.autocast.__init__, module._cast
    stock_enter = module.autocast.__enter__

    def alias(device_type: str) -> str:
        return "cpu" if device_type == "cuda" else device_type

    @torch.compiler.disable  # after a graph break, it would be compiled on its own, and fail
    @functools.wraps(stock_init)  # torch.compile reads its signature
    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and dtype is None and not _is_inside_autocast_block():
            dtype = torch.float16  # CUDA's default; the CPU's is bf16
        stock_init(self, alias(device_type), dtype, *args, **kwargs)

    @functools.wraps(stock_enter)
    def enter(self: Any) -> Any:
        stock_enter(self)
        if may_be_disabled_by_torch(self) and _is_enabled_decorator(self):
            torch.set_autocast_enabled("cpu", True)  # __exit__ undoes it
        return self

    def cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return stock_cast(value, alias(device_type), dtype)

    def aliased(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(device_type: Any = "cuda", *args: Any, **kwargs: Any) -> Any:
            if isinstance(device_type, bool):  # the old form, set_autocast_enabled(False)
                return function("cpu", device_type)
            return function(alias(device_type), *args, **kwargs)

        return call

    patches: list[tuple[Any, str, Any]] = [
        (module.autocast, "__init__", init),
        (module.autocast, "__enter__", enter),
        (module, "_cast", cast),
        *((torch, name, aliased(getattr(torch, name))) for name in _AUTOCAST_STATE_FUNCTIONS),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _is_inside_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def may_be_disabled_by_torch(block: Any) -> bool:
    """Return whether an `autocast("cuda")` is off, perhaps only because there is no GPU.

    torch disables such a block when it is built, and does not keep what was asked for. This
    concerns the blocks that were built before the emulation began, such as decorators.
    """
    return block.device == "cuda" and not block._enabled and not torch.cuda.is_available()


def decorated_function(block: Any) -> Callable[..., Any] | None:
    """Return the function that `block` decorates, if the block is being entered for it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "decorate_autocast":
            names = frame.f_locals
            return names["func"] if names.get("autocast_instance") is block else None
        frame = frame.f_back
    return None


def _is_enabled_decorator(block: Any) -> bool:
    """Return whether `block` is a decorator whose source code asks for autocast to be on."""
    if (decorated := decorated_function(block)) is None:
        return False
    function = inspect.unwrap(decorated)
    code = getattr(function, "__code__", None)
    enabled = _enabled_argument(code) if code else None
    if isinstance(enabled, ast.Name):  # as in @autocast("cuda", enabled=USE_AMP)
        return function.__globals__.get(enabled.id) is True
    return isinstance(enabled, ast.Constant) and bool(enabled.value)


@functools.cache
def _enabled_argument(code: Any) -> ast.expr | None:
    """Return the `enabled` argument of a function's autocast decorator, or None without one."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    for call in getattr(definition, "decorator_list", ()):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
            given = [x.value for x in call.keywords if x.arg == "enabled"] + call.args[2:3]
            # torch.cuda.amp.autocast takes `enabled` first, where torch.autocast takes the device.
            given += [x for x in call.args[:1] if isinstance(getattr(x, "value", None), bool)]
            return given[0] if given else ast.Constant(True)
    return None


@contextlib.contextmanager
def autocast_blocks_watched(
    after_enter: Callable[[Any], None], after_exit: Callable[[Any], None]
) -> Iterator[None]:
    """Call the two functions with each autocast block, including those built earlier."""
    blocks: Any = torch.autocast
    stock_enter, stock_exit = blocks.__enter__, blocks.__exit__

    @functools.wraps(stock_enter)
    def enter(self: Any) -> Any:
        stock_enter(self)
        after_enter(self)
        return self

    @functools.wraps(stock_exit)
    def leave(self: Any, *exception: Any) -> Any:
        stock_exit(self, *exception)
        after_exit(self)
        return False

    blocks.__enter__, blocks.__exit__ = enter, leave
    try:
        yield
    finally:
        blocks.__enter__, blocks.__exit__ = stock_enter, stock_exit
