"""Say where each op comes from: its module and line, and in backward the op it differentiates."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_zoo.precision import torch_private
from amp_zoo.probe.frames import Line, calling_lines, current_frames, places_of, running_lines

_FRIENDLY_NAMES = {
    "_to_copy": "to",
    "addmm": "linear",
    "native_batch_norm": "batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
}


class Site(NamedTuple):
    """The calls of one op from one place in one module. A loop makes many calls at one site."""

    module: str | None
    line: Line | None
    op: str
    in_backward: bool


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Value:
    """The content of one block of memory. Values link the calls into a data-flow graph."""

    maker: "Call | None"  # None if it was there before the pass


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Call:
    """One call of an op. In backward, `module` and `line` are those of the forward call."""

    op: str
    module: str | None  # None is outside the modules that have a name
    line: Line | None
    caller: Line | None = None  # the user's line, if `line` is in a library
    foreign_module: nn.Module | None = None  # the module that ran it, if that has no name
    in_backward: bool = False
    origin: "Call | None" = None  # in backward, the forward call that is being differentiated
    applied_in: str | None = None  # the module that applied the custom Function which ran it
    function: Any = None  # the custom Function whose backward ran it
    index: int = 0  # among the calls of its pass
    makes_half: bool = False  # it computes a half tensor, and so may round
    detaches: bool = False  # it casts a tensor that needs a gradient, without a graph
    is_scaled: bool = False  # its result is proportional to the loss scale
    scale: float | None = None  # the loss scale, if this is the product in `GradScaler.scale`
    flops: int = 0
    inputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def is_cast(self) -> bool:
        return self.op == "_to_copy"

    @property
    def site(self) -> Site:
        return Site(self.module, self.line, self.op, self.in_backward)

    @property
    def friendly_op(self) -> str:
        return _FRIENDLY_NAMES.get(self.op, self.op)

    @property
    def users_line(self) -> Line | None:
        return self.caller or self.line

    def makers(self) -> list["Call"]:
        """Return the calls that made its inputs."""
        return [value.maker for value in self.inputs if value.maker is not None]


class _Running(NamedTuple):
    """A running module. The fields are those of `Call`."""

    name: str | None = None
    foreign_module: nn.Module | None = None
    applied_in: str | None = None


_OUTSIDE = _Running()


class CallSites:
    """Follows the modules that are running, and describes each op as a `Call`."""

    def __init__(self) -> None:
        self._stack: list[_Running] = []
        self._by_node: dict[int, Call] = {}  # the forward call behind each of autograd's nodes
        self._modules_at: dict[tuple[Line | None, str], set[str]] = defaultdict(set)

    @property
    def depth(self) -> int:
        """The number of modules that are running."""
        return len(self._stack)

    @property
    def module(self) -> str | None:
        """The innermost running module of those that have a name."""
        return self._stack[-1].name if self._stack else None

    def enter(self, name: str | None, foreign_module: nn.Module | None = None) -> None:
        """Note that a module begins. One with no name counts as a part of its caller."""
        outer = self._stack[-1] if self._stack else _OUTSIDE
        applied_in = outer.applied_in
        if applied_in is None and torch_private.is_in_custom_forward():
            applied_in = outer.name
        if name is not None:
            self._stack.append(_Running(name, None, applied_in))
        elif outer.name is None and outer.foreign_module is None:
            self._stack.append(_Running(None, foreign_module, applied_in))
        else:
            self._stack.append(outer._replace(applied_in=applied_in))

    def leave(self) -> None:
        self._stack.pop()

    def forget_nodes(self, before: int) -> None:
        """Forget the calls behind autograd's older nodes, whose backward will not run any more."""
        self._by_node = {number: x for number, x in self._by_node.items() if number >= before}

    def describe(self, op: str) -> Call:
        """Return the call of the op that is running now."""
        node = torch_private.running_node()
        if node is None:
            return self._forward_call(op)
        # The first op of a custom Function may add a node of its own, as autocast's casts do.
        origin = self._by_node.get(node) or self._by_node.get(node + 1)
        function = torch_private.running_custom_function()
        call = self._recomputed_call(op, origin)
        if call is None:
            call = Call(op, None, None, in_backward=True, origin=origin)
            if origin:
                call.module = origin.module if origin.applied_in is None else origin.applied_in
                call.line, call.caller, call.foreign_module = (
                    origin.line,
                    origin.caller,
                    origin.foreign_module,
                )
            if function:
                written = (x for x in current_frames() if x.f_code.co_name == "backward")
                call.line = calling_lines(places_of(written))[0] or call.line
        if function and origin:
            call.function = function
            call.applied_in = origin.module if origin.applied_in is None else origin.applied_in
        return call

    def _recomputed_call(self, op: str, origin: Call | None) -> Call | None:
        """Describe a forward op that activation checkpointing runs again during backward."""
        if self._stack:
            return self._forward_call(op)
        if origin and torch.is_grad_enabled():  # a plain function, inside the module that it is in
            line, _ = running_lines()
            if around := [x for x in self._modules_at[line, op] if is_inside(origin.module, x)]:
                return self._forward_call(op, max(around, key=len))
        return None

    def _forward_call(self, op: str, module: str | None = None) -> Call:
        line, caller = running_lines()
        running = self._stack[-1] if self._stack else _OUTSIDE
        module = running.name if module is None else module
        call = Call(op, module, line, caller, running.foreign_module, applied_in=running.applied_in)
        self._by_node.setdefault(torch_private.newest_node(), call)
        if module is not None:
            self._modules_at[line, op].add(module)
        return call


def is_inside(name: str | None, parent: str) -> bool:
    """Return whether the module `name` is `parent` or one of its descendants."""
    return name is not None and (not parent or f"{name}.".startswith(f"{parent}."))
