"""The ops of one pass, each with the module and the line that called it."""

import dataclasses
import functools
import inspect
import linecache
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


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@dataclasses.dataclass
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
        self.exits: dict[str, list[torch.dtype]] = {}  # output dtypes, in the order of returning
        self._handler = handler
        self._stack: list[str] = []
        self._by_node: dict[int, Call] = {}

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
        result = self._handler(call, op, args, kwargs)
        self.raised = None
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
            module = self._stack[-1] if self._stack else None
            call = Call(index, name, module, users_line(_frames(inspect.currentframe())))
            self._by_node.setdefault(torch_private.newest_node(), call)
            return call
        # The first op of a custom Function may add a node of its own, as autocast's casts do.
        origin = self._by_node.get(node) or self._by_node.get(node + 1)
        module, line = (origin.module, origin.line) if origin else (None, None)
        return Call(index, name, module, line, in_backward=True, origin=origin)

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


def _frames(frame: FrameType | None) -> Iterable[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back
