"""Read autograd's graph: its nodes, the tensors that a loss trains, and whether it was scaled."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from amp_zoo.precision.torch_private import watching

_MARK = "amp_zoo.scaled"
_LINEAR = ("Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "Stack", "ToCopy", "Clone")
_MOST_NODES = 200


def nodes_of(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each node that a backward pass from some tensors would run."""
    seen, waiting = set(), [x.grad_fn for x in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def leaf_nodes_of(losses: Iterable[Tensor]) -> list[Any]:
    """Return the nodes that write a `.grad`. Each has its tensor as `variable`."""
    return [node for node in nodes_of(losses) if hasattr(node, "variable")]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """One call of `GradScaler.scale`."""

    loss: Tensor  # before it
    scale: float


def mark_scaled(scaled: Tensor, scaling: Scaling) -> None:
    if scaled.grad_fn is not None:
        scaled.grad_fn.metadata[_MARK] = scaling  # type: ignore[index]


def scalings_in(losses: Sequence[Tensor]) -> tuple[set[int], list[Scaling]]:
    """Return how often the terms of some losses were scaled, and the calls that did it.

    `scale(a) + scale(b)` gives {1}, `scale(a) + b` gives {0, 1}, and `scale(scale(a))` {2}.
    """
    counts: dict[Any, set[int]] = {}
    calls: list[Scaling] = []

    def count(node: Any) -> set[int]:
        if node in counts:
            return counts[node]
        counts[node] = set()
        name = type(node).__name__
        if not name.startswith(_LINEAR):
            counts[node] = {0}
        elif len(counts) < _MOST_NODES:
            inputs = [count(x) for x, _ in node.next_functions if x is not None]
            if scaling := node.metadata.get(_MARK):
                calls.append(scaling)
                counts[node] = {n + 1 for n in inputs[0] or {0}}
            elif name.startswith(("Mul", "Div")):
                counts[node] = max(inputs, key=lambda x: max(x, default=0))
            else:
                counts[node] = set().union(*inputs)
        return counts[node]

    found = set().union(*(count(x.grad_fn) for x in losses)) or {0}
    counts.clear()  # `count` refers to itself, and would keep the graph until the next collection
    return found, calls


def last_factors(losses: Sequence[Tensor]) -> list[float]:
    """Return the numbers that the losses were multiplied by, in their last two ops."""
    nodes: list[Any] = [x.grad_fn for x in losses if x.grad_fn is not None]
    nodes += [parent for node in nodes for parent, _ in node.next_functions]
    products = [x for x in nodes if type(x).__name__.startswith("Mul") and _MARK not in x.metadata]
    return [factor for node in products for factor in watching.constant_factors(node)]
