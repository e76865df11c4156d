"""Find a gradient penalty that is computed from gradients which still carry the loss scale."""

import math
from typing import Any

from amp_zoo.check.events import Backward, Rule
from amp_zoo.check.replay.replay import Replay
from amp_zoo.check.replay.tape import Node, Role, ancestors, numbers_in
from amp_zoo.check.rules.cures import Words, times
from amp_zoo.check.rules.diagnoser import Diagnoser
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.values import ratio

_LEAST_SCALE = 4
_HARMFUL_CHANGE = 0.05


class Penalty(Rule):
    def __init__(self, *context: Any, diagnoser: Diagnoser) -> None:
        super().__init__(*context)
        self._diagnoser = diagnoser
        self._judged: set[Line] = set()
        self._scaler: Any = None
        self._has_read_scale = False

    def on_scaler_built(self, scaler: Any, _: Any) -> None:
        self._scaler = scaler

    def on_scale_read(self) -> None:
        self._has_read_scale = True

    def after_backward(self, backward: Backward) -> None:
        has_read_scale, self._has_read_scale = self._has_read_scale, False
        if backward.leaves is None or not self.journal.uses_scaler:
            return
        nodes = ancestors(slot.node for slot, _ in backward.roots)
        for gradient, scale in scaled_gradients(nodes):
            self.journal.checked[type(self).__name__] = "The gradient penalty is unscaled."
            later = _descendants(gradient, nodes)
            if scale < _LEAST_SCALE or any(_unscales(x, scale, has_read_scale) for x in later):
                continue
            if gradient.line in self._judged or (change := self._dependence(backward)) is None:
                continue
            self._judged.add(gradient.line)
            if change < _HARMFUL_CHANGE:  # the scale cancels, as in a sign or a normalised vector
                continue
            self.journal.find(
                "penalty_on_scaled_gradients",
                gradient.line,
                "These gradients are those of a scaled output, and go into the loss at "
                f"{backward.line} without being divided by the scale. So they are {times(scale)} "
                "too large, and the scaler unscales only the parameters' gradients. The loss "
                f"should not depend on the scale, but changes by {change:.0%} at a quarter of it.",
                f"inverse_scale = 1 / {Words(self._scaler).scaler}.get_scale()\n"
                "gradients = [x * inverse_scale for x in gradients]  # before the penalty",
            )

    def _dependence(self, backward: Backward) -> float | None:
        """Return by how much the loss changes with the scale, or None if that cannot be told."""
        nodes = [slot.node for slot, _ in backward.roots]
        replay, losses = Replay(nodes, self.names, self.recorder.device_type), []
        with self._diagnoser.examining(replay, backward.roots) as examination:
            for factor in (1.0, 0.25):
                replay.scale_factor = factor
                examination.as_run()
                losses.append(examination.loss)
        if len(losses) < 2 or not all(map(math.isfinite, losses)):
            return None
        return ratio(losses[0] - losses[1], max(map(abs, losses)))


def scaled_gradients(nodes: list[Node]) -> list[tuple[Node, float]]:
    """Return each `autograd.grad` of scaled outputs among some nodes, with the scale."""
    found = []
    for node in nodes:
        if node.role is Role.GRADIENT:
            # The scaled output may have been summed since.
            near = [*node.parents, *(x for parent in node.parents for x in parent.parents)]
            if scaling := next((x for x in near if x.role is Role.SCALE), None):
                found.append((node, scaling.arguments[0][1]))
    return found


def _descendants(first: Node, nodes: list[Node]) -> list[Node]:
    later = {first}
    for node in nodes:  # they are in order
        if not later.isdisjoint(node.parents):
            later.add(node)
    return [x for x in later if x is not first and x.role is not Role.SCALE]


def _unscales(node: Node, scale: float, has_read_scale: bool) -> bool:
    """Return whether a call takes the scale out, of the gradients or of their squares."""
    if any(x.role is Role.SCALE and not x.sources for x in node.parents):
        return True  # the script has got the scale as a tensor, by scaling a 1
    powers = [abs(math.log(abs(x), scale)) for x in numbers_in(node) if 0 < abs(x) < math.inf]
    if has_read_scale:  # the factor may include the penalty's weight
        return any(x > 0.6 for x in powers) and _multiplies(node)
    return any(math.isclose(x, 1) or math.isclose(x, 2) for x in powers)


def _multiplies(node: Node) -> bool:
    name = getattr(node.function, "__name__", "")
    return "mul" in name or "div" in name
