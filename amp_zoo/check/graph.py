"""Read off autograd's graph whether a loss was scaled, and which tensors it trains."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MARK = "amp_zoo.scaled"
_LINEAR = ("Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "Stack", "ToCopy", "Clone")
_MOST_NODES = 200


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


def leaves_of(losses: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors whose `.grad` a backward pass from some losses writes."""
    seen, leaves, waiting = set(), [], [x.grad_fn for x in losses]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves.append(leaf)
    return leaves
