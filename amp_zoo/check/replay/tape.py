"""The recorded calls, as a graph from each live tensor back to the inputs of its step.

The tape holds inputs but no results, so it keeps no activation alive.
"""

import copy
import dataclasses
import enum
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from amp_zoo.diagnosis.source import Line
from amp_zoo.precision.torch_private.watching import node_number


class Role(enum.Enum):
    CALL = "a module or function"
    WRITE = "a function that writes into its first argument"
    SCALE = "GradScaler.scale"
    GRADIENT = "autograd.grad"


class Setting(NamedTuple):
    """The modes that a call ran in."""

    autocast: torch.dtype | None
    block: int  # calls with the same number shared autocast's cache of weights
    caches_weights: bool
    fp32_sets: tuple[Any, ...]  # the (model, patterns) of each open `amp_zoo.autocast`


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One call. In `arguments`, a `Slot` stands for each result of an earlier call."""

    function: Any
    line: Line
    setting: Setting
    grad_enabled: bool
    role: Role = Role.CALL
    arguments: Any = None
    random_state: list[Tensor] | None = None
    modules: list[nn.Module] = dataclasses.field(default_factory=list)  # the outermost that ran
    parents: list["Node"] = dataclasses.field(default_factory=list)
    sources: frozenset[Any] = frozenset()  # the modules and weights behind it
    involves_half: bool = False  # it or an ancestor ran under autocast, or made a half tensor
    unseen_nodes: list[int] = dataclasses.field(default_factory=list)  # autograd's; see `link`
    order: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """The `index`th tensor among a call's results."""

    node: Node
    index: int


class Tape:
    def __init__(self) -> None:
        self.slots: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._orders = itertools.count()

    def slot_of(self, tensor: Tensor) -> Slot | None:
        return self.slots.get(tensor)

    def link(self, node: Node, arguments: Any, copies: Callable[[Tensor], bool]) -> None:
        """Give a node its arguments, before the call can change them.

        Those that are not on the tape become constants, and are copied if `copies` says so.
        """
        sources = set()

        def to_slot(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if slot := self.slots.get(value):
                node.parents.append(slot.node)
                return slot
            if value.grad_fn is not None:  # it has a history that was not recorded
                node.unseen_nodes.append(node_number(value))
            elif value.requires_grad:
                sources.add(value)
                return value
            return value.detach().clone() if copies(value) else value.detach()

        node.arguments = rebuilt(arguments, to_slot)
        node.sources = frozenset(sources).union(*(x.sources for x in node.parents))
        node.involves_half = any(x.involves_half for x in node.parents)
        node.order = next(self._orders)

    def add_results(self, node: Node, results: list[Tensor]) -> None:
        for index, tensor in enumerate(results):
            if not isinstance(tensor, nn.Parameter):
                self.slots[tensor] = Slot(node, index)

    def forget(self, is_kept: Callable[[Tensor, Node], bool]) -> None:
        """Take tensors off the tape. Later calls then take them as constants."""
        for tensor, slot in list(self.slots.items()):
            if not is_kept(tensor, slot.node):
                del self.slots[tensor]


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Return some nodes and all that they depend on, in the order in which they ran."""
    seen, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.parents
    return sorted(seen, key=lambda x: x.order)


def numbers_in(node: Node) -> Iterator[float]:
    """Yield the constant scalars among a call's arguments."""
    args, kwargs = node.arguments
    for value in (*args, *kwargs.values()):
        is_scalar_tensor = isinstance(value, Tensor) and value.numel() == 1
        if isinstance(value, int | float) or (is_scalar_tensor and not value.is_complex()):
            yield float(value)


def rebuilt(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of nested lists, tuples, dicts and dataclasses, with each leaf converted."""
    if isinstance(value, Tensor | Slot | torch.Size):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [rebuilt(x, convert) for x in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: rebuilt(x, convert) for key, x in value.items()}
    if isinstance(value, dict | UserDict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = rebuilt(item, convert)
        return twin
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module)
    if is_dataclass and any(isinstance(x, Tensor | Slot) for x in _fields(value).values()):
        twin = copy.copy(value)
        for name, item in _fields(value).items():
            object.__setattr__(twin, name, rebuilt(item, convert))
        return twin
    return convert(value)


def _fields(value: Any) -> dict[str, Any]:
    return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
