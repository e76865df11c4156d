"""The ops of one pass, each with the module and the line that called it."""

import dataclasses
import functools
import inspect
import linecache
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent / "_")[:-1],
    *(str(_PACKAGE / name / "_")[:-1] for name in ("diagnosis", "precision", "engine")),
    "<frozen",
)


class MeasurementError(RuntimeError):
    """The diagnoser's own code failed. That says nothing about the model."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """The content of one block of memory, by which data flow is followed."""

    maker: "Call | None"  # None if it was there before the pass


@dataclasses.dataclass(eq=False)
class Call:
    """In backward, `module` and `line` are those of `origin`, the call that is differentiated."""

    index: int
    op: str
    module: str | None  # None is outside the model
    line: Line | None
    in_backward: bool = False
    origin: "Call | None" = None
    makes_half: bool = False  # it computes a half tensor, and so may round
    detaches: bool = False  # it casts or detaches a tensor that needs a gradient, without a graph
    flops: int = 0
    inputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def is_cast(self) -> bool:
        return self.op == "_to_copy"


Handler = Callable[[Call, Any, Any, Any], Any]  # (call, op, args, kwargs)


def running(function: Callable[[Any, Any, Any], Any] | None = None) -> Handler:
    """A handler that has no use for the call."""
    return lambda _, op, args, kwargs: (
        function(op, args, kwargs) if function else op(*args, **kwargs)
    )


class Trace:
    def __init__(self, handler: Handler) -> None:
        self.calls: list[Call] = []
        self.raised: Call | None = None  # the last op, if it raised
        self.own_error: Exception | None = None  # raised by the handler, on an op that works
        self.exits: dict[str, list[torch.dtype]] = {}  # output dtypes, in the order of returning
        self._handler = handler
        self._stack: list[str] = []
        self._by_node: dict[int, Call] = {}
        self._modules_at: dict[tuple[Line | None, str], set[str]] = defaultdict(set)  # and by op
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()

    def follow(self, modules: Mapping[str, nn.Module]) -> None:
        for name, module in hookable(modules).items():
            module.register_forward_pre_hook(functools.partial(self._enter, name), prepend=True)
            module.register_forward_hook(functools.partial(self._leave, name), always_call=True)

    def _enter(self, name: str, *_: Any) -> None:
        self._stack.append(name)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._stack.pop()
        self.exits.setdefault(name, [x.dtype for x in tensors_in(output)])

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        call = self.raised = self._describe(op)
        self.calls.append(call)
        try:
            result = self._handler(call, op, args, kwargs)
        except Exception as error:
            op(*args, **kwargs)  # if the op itself raises, the error is the model's
            self.own_error = error
            raise
        self.raised = None
        if not torch_private.only_views(op):
            call.inputs = [self._values.setdefault(x, Value(None)) for x in _storages(args)]
            self._values.update((x, Value(call)) for x in _storages(result))
        call.makes_half = not torch_private.only_views(op) and any(
            x.dtype in HALF_DTYPES for x in tensors_in(args[:1] if result is None else result)
        )
        call.flops = torch_private.count_flops(op, args, kwargs, result)
        if call.is_cast and not torch.is_grad_enabled() and not call.in_backward:
            call.detaches = args[0].requires_grad
        return result

    def _describe(self, op: Any) -> Call:
        index, name = len(self.calls), op.overloadpacket.__name__
        node = torch_private.running_node()
        if node is None or self._stack:  # activation checkpointing runs modules during backward
            return self._in_forward(index, name, self._stack[-1] if self._stack else None)
        # The first op of a custom Function may add a node of its own, as autocast's casts do.
        origin = self._by_node.get(node) or self._by_node.get(node + 1)
        module, line = (origin.module, origin.line) if origin else (None, None)
        if torch.is_grad_enabled():  # it may also run a plain function again, inside its module
            known = self._modules_at[users_line(_frames(inspect.currentframe())), name]
            if around := [x for x in known if is_inside(module, x)]:
                return self._in_forward(index, name, max(around, key=len))
        written = (x for x in _frames(inspect.currentframe()) if x[0].f_code.co_name == "backward")
        return Call(index, name, module, users_line(written) or line, True, origin)

    def _in_forward(self, index: int, op: str, module: str | None) -> Call:
        call = Call(index, op, module, users_line(_frames(inspect.currentframe())))
        self._by_node.setdefault(torch_private.newest_node(), call)
        if module is not None:
            self._modules_at[call.line, op].add(module)
        return call

    def half_share(self) -> float:
        """The share of the FLOPs of convolutions and products that ran in half."""
        total = sum(call.flops for call in self.calls)
        return sum(call.flops for call in self.calls if call.makes_half) / total if total else 0.0


def hookable(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    return {k: x for k, x in modules.items() if not isinstance(x, torch.jit.ScriptModule)}


def is_inside(name: str | None, parent: str) -> bool:
    return name is not None and (not parent or f"{name}.".startswith(f"{parent}."))


def users_line(innermost_first: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in innermost_first:
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return Line(file, number)
    return None


def _storages(value: Any) -> list[Any]:
    return [
        x.untyped_storage()
        for x in tensors_in(value)
        if x.layout == torch.strided and not x.is_nested
    ]


def _frames(frame: FrameType | None) -> Iterable[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back
