"""Find a gradient penalty that is computed from gradients which still carry the loss scale."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from amp_zoo.check.examiner import Obstacle
from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.advice import Words, times
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.values import ratio
from amp_zoo.probe.events import Backward
from amp_zoo.probe.frames import Line
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, View

_LEAST_SCALE = 4
_HARMFUL_CHANGE = 0.05


class Penalty(Rule):
    kinds = {
        "penalty_on_scaled_gradients": Kind(
            "`autograd.grad` of a scaled output goes into the loss",
            "nothing divides it by the scale, and the loss changes with that",
        )
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gradients: list[tuple[Line, float, set[Block]]] = []  # since the last backward pass
        self._judged: set[Line] = set()
        self._scaler: Any = None
        self._has_read_scale = False

    def on_scaler_built(self, scaler: Any, _: Any) -> None:
        self._scaler = scaler

    def on_scale_read(self) -> None:
        self._has_read_scale = True

    def on_scaled_gradients(self, gradients: Sequence[Tensor], scale: float, line: Line) -> None:
        blocks = set(filter(None, map(self.recorder.writer.tape.block_of, gradients)))
        if line not in self._judged and scale >= _LEAST_SCALE:
            self._gradients = [*self._gradients[-7:], (line, scale, blocks)]

    def after_backward(self, backward: Backward) -> Results:
        has_read_scale, self._has_read_scale = self._has_read_scale, False
        gradients, self._gradients = self._gradients, []
        for line, scale, blocks in gradients if backward.recording else ():
            assert backward.recording is not None
            if not (later := _descendants(blocks, backward.recording())):
                continue
            self._judged.add(line)
            change = 0.0
            if not any(_unscales(x, scale, has_read_scale) for x in later):
                try:
                    change = self.examiner.measure(backward.recording(), _dependence)
                except Obstacle as why:
                    yield Gap(line, f"the gradient penalty at {line} was not measured, as {why}.")
                    continue
            if not change >= _HARMFUL_CHANGE:  # the scale may cancel, as in a sign
                yield Covered(line, "The gradient penalty does not depend on the loss scale.")
                continue
            yield Finding.at(
                line,
                "penalty_on_scaled_gradients",
                "These gradients are those of a scaled output, and go into the loss at "
                f"{backward.line} without being divided by the scale. So they are {times(scale)} "
                "too large, and the scaler unscales only the parameters' gradients. The loss "
                f"should not depend on the scale, but changes by {change:.0%} at a quarter of it.",
                f"inverse_scale = 1 / {Words(self._scaler).scaler}.get_scale()\n"
                "gradients = [x * inverse_scale for x in gradients]  # before the penalty",
            )


def _dependence(playback: Playback) -> float:
    """Return by how much the loss, in fp32, changes with the scale of the inner gradients."""
    losses = []
    for playback.inner_scale_factor in (1.0, 0.25):
        losses.append(playback.run(None).losses["loss"])
    return ratio(losses[0] - losses[1], max(map(abs, losses)))


def _descendants(blocks: set[Block], recording: Recording) -> list[Entry]:
    """Return the forward ops that some blocks go into, directly or not."""
    reached, found = set(blocks), []
    for entry in recording.entries:
        if not (entry.call.in_backward or entry.call.scale or reached.isdisjoint(entry.reads)):
            reached.update(entry.writes)
            found.append(entry)
    return found


def _unscales(entry: Entry, scale: float, has_read_scale: bool) -> bool:
    """Return whether an op takes the scale out, of the gradients or of their squares."""
    powers = [abs(math.log(abs(x), scale)) for x in _numbers_in(entry) if 0 < abs(x) < math.inf]
    if has_read_scale:  # the factor may include the penalty's weight
        return any(x > 0.6 for x in powers) and entry.call.op.rstrip("_").endswith(("mul", "div"))
    return any(math.isclose(x, 1, rel_tol=1e-6) or math.isclose(x, 2, rel_tol=1e-6) for x in powers)


def _numbers_in(entry: Entry) -> Iterator[float]:
    """Yield the single numbers among an op's arguments that the pass has not computed."""
    for value in (*entry.args, *entry.kwargs.values()):
        if isinstance(value, View):
            values = value.block.values
            if isinstance(values, Tensor) and values.numel() == 1 and not values.is_complex():
                yield float(values)
        elif isinstance(value, int | float):
            yield float(value)
