"""Measure what backward loses: with too low a loss scale or none, or inside an autocast block."""

import bisect
import dataclasses
import math
from typing import Any

import torch
from torch.amp import GradScaler

from amp_zoo.check.examiner import Obstacle
from amp_zoo.check.record import Gap, Results
from amp_zoo.check.rules.advice import Words, loss_scaling_cure, statement
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.screening import Screening
from amp_zoo.diagnosis.subject import Outcome
from amp_zoo.diagnosis.values import dtype_name, norm, ratio
from amp_zoo.probe.events import Backward, total_norm
from amp_zoo.probe.frames import Line
from amp_zoo.probe.recording import Recording

_LOW_SCALE = 1024
_SHRUNK = 8  # for a gradient; a squared error falls by the square
_FACTORS = (2.0**24, 2.0**16, 2.0**8)
_MOST_HALVINGS = 32  # of the gradients, in the search for their headroom
_UNDERFLOWS = "a higher scale changes the gradient by 10%, or a quarter of its tensors by half"


@dataclasses.dataclass(frozen=True)
class _Loss:
    """How much of one pass's gradients another pass loses."""

    error: float  # of the whole gradient, relative to its norm
    lost_tensors: float  # the fraction of the weight tensors whose gradient is over half off
    zeros: float  # the fraction of the entries that have become 0

    @property
    def is_harmful(self) -> bool:
        return not self.error < 0.1 or self.lost_tensors >= 0.25


class GradientRange(Rule):
    """`TrainingPasses` calls its two checks on each first pass. Later ones it takes up itself."""

    kinds = {
        "no_loss_scaling": Kind("fp16 gradients underflow, as nothing scales them", _UNDERFLOWS),
        "loss_scale_too_low": Kind("fp16 gradients underflow at the script's scale", _UNDERFLOWS),
        "backward_inside_autocast": Kind(
            "Backward runs an fp32 island in half",
            "the gradient differs as much from that outside the block",
        ),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._disabled_scaler: Line | None = None
        # For each fp16 pass, its loss and its gradient's norm when it was last measured.
        self._sizes: dict[Any, tuple[float, float]] = {}
        self._is_waiting = False

    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None:
        if not scaler.is_enabled():
            self._disabled_scaler = line

    def after_backward(self, backward: Backward) -> Results:
        """Try a low scale again once the gradients have shrunk."""
        has_found = bool(self.record.findings)  # it may be what has brought the scale down
        if backward.scale >= _LOW_SCALE or has_found or backward.kind not in self._sizes:
            return
        (loss, size), (old_loss, old_size) = _sizes_of(backward), self._sizes[backward.kind]
        if not (loss * _SHRUNK**2 < old_loss or size * _SHRUNK < old_size < math.inf):
            return
        self._is_waiting = backward.recording is None
        if backward.recording:
            try:
                yield from self.check_underflow(backward.recording(), backward, None)
            except Obstacle as why:
                reason = (
                    f"the gradients at {backward.line} have shrunk, and were not measured again"
                )
                yield Gap(type(self).__name__, f"{reason}, as {why}.")

    def before_next_step(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self.recorder.record()

    def check_underflow(
        self, recording: Recording, backward: Backward, screening: Screening | None
    ) -> Results:
        """Compare the gradients at the script's scale with those at a higher one."""
        if recording.dtype != torch.float16:
            return
        self._sizes[backward.kind] = _sizes_of(backward)
        is_scaled = backward.scalings != {0}
        if is_scaled and screening and screening.agrees:
            yield self.covered("With the scaler, the gradients do not underflow in fp16.")
        elif is_scaled or not self.loop.uses_scaler:  # else it is an `unscaled_backward`
            yield from self.examiner.measure(recording, lambda x: list(self._measure(x, backward)))

    def _measure(self, playback: Playback, backward: Backward) -> Results:
        own = playback.as_recorded()
        if not has_finite_gradients(own):  # so the scaler is about to lower its scale
            return
        higher = (playback.as_recorded(backward.scale * x) for x in _FACTORS)
        better = next(filter(has_finite_gradients, higher), own)
        loss = _loss_between(own, better)
        evidence = (
            f"Beside the same pass at a scale of {better.scale:g}, {loss.zeros:.0%} of the "
            f"gradient's entries are 0, and it is {loss.error:.0%} off."
        )
        if loss.is_harmful and backward.scalings == {0}:
            yield self._no_scaling(backward, evidence)
        elif loss.is_harmful:
            yield Finding.at(
                backward.line,
                "loss_scale_too_low",
                f"At a loss scale of {backward.scale:g}, the gradients underflow. {evidence}",
                f"scaler = torch.amp.GradScaler(init_scale={better.scale})  # and let it adapt",
            )
        elif backward.scalings == {0}:
            factor = _headroom(playback, better)
            yield self.covered("The gradients' range in fp16, at this size alone: see the notes.")
            yield Note(
                "no_loss_scaling",
                f"fp16 runs with no working GradScaler at {backward.line}. So far that costs only "
                f"{loss.error:.2%} of the gradient. The headroom is a factor of {factor:,}: under "
                f"a mean loss, these gradients underflow from about {factor:,} times this many "
                "samples, pixels or accumulated batches, or once training has shrunk them as far.",
            )
        else:
            yield self.covered("With the scaler, the gradients do not underflow in fp16.")

    def _no_scaling(self, backward: Backward, evidence: str) -> Finding:
        line, cause = backward.line, "This fp16 loss is not scaled"
        cure = loss_scaling_cure(Words(), backward.line)
        if self._disabled_scaler and not self.loop.uses_scaler:
            line, cause = self._disabled_scaler, "This scaler is disabled, but autocast runs fp16"
            cure = "torch.amp.GradScaler(enabled=True)  # whenever autocast runs fp16"
        detail = f"{cause}, so small gradients round to 0. {evidence}"
        return Finding.at(line, "no_loss_scaling", detail, cure)

    def check_backward_autocast(self, recording: Recording, backward: Backward) -> Results:
        """Compare backward inside the autocast block with outside."""
        if backward.autocast is None:
            return
        if (harm := self.examiner.measure(recording, lambda x: _harm_inside(x, backward))) is None:
            text = f"backward() at {backward.line} runs inside autocast. That did no harm here."
            yield Note("backward_inside_autocast", text)
            return
        yield Finding.at(
            backward.line,
            "backward_inside_autocast",
            "backward() runs inside autocast, so the matmuls that ran forward in fp32 run backward "
            f"in {dtype_name(backward.autocast)}. {harm}, where outside the block it is right.",
            "with torch.autocast(...):\n    loss = ...\n"
            f"{statement(backward.line, 'loss.backward()')}  # after the block",
        )


def has_finite_gradients(outcome: Outcome) -> bool:
    sizes = map(norm, outcome.gradients.values())
    return outcome.error is None and bool(outcome.gradients) and all(map(math.isfinite, sizes))


def _harm_inside(playback: Playback, backward: Backward) -> str | None:
    harm = None
    for scale in (backward.scale, backward.scale / 2**8, backward.scale / 2**16):
        playback.backward_in_autocast = False
        outside = playback.as_recorded(scale)
        playback.backward_in_autocast = True
        if not has_finite_gradients(outside):
            continue
        if has_finite_gradients(inside := playback.as_recorded(scale)):
            loss = _loss_between(inside, outside)
            return f"The gradient is {loss.error:.0%} off" if loss.is_harmful else None
        harm = "The gradient is not finite"
        if backward.scalings == {0}:  # no scaler would lower the scale
            break
    return harm


def _headroom(playback: Playback, better: Outcome) -> int:
    """Return by what factor the gradients must shrink before their underflow does harm."""

    def is_harmful(halvings: int) -> bool:
        return _loss_between(playback.as_recorded(2.0**-halvings), better).is_harmful

    return 2 ** bisect.bisect_left(range(_MOST_HALVINGS), True, lo=1, key=is_harmful)


def _loss_between(outcome: Outcome, better: Outcome) -> _Loss:
    """Compare the gradients of two passes, each divided by its loss scale."""
    sizes, gaps, zeros, entries = [], [], 0, 0
    for name, exact in better.gradients.items():
        own = outcome.gradients.get(name, torch.zeros_like(exact))
        sizes.append(norm(exact) / better.scale)
        gaps.append(norm(own / outcome.scale - exact / better.scale))
        zeros += int(((own == 0) & (exact != 0)).sum())
        entries += int(exact.count_nonzero())
    # A gradient that is all but 0 beside the others is rounding noise, as of a bias before a norm.
    least = 1e-4 * math.hypot(*sizes)
    errors = [gap / size for gap, size in zip(gaps, sizes, strict=True) if size > least]
    return _Loss(
        error=ratio(math.hypot(*gaps), math.hypot(*sizes)),
        lost_tensors=sum(x > 0.5 for x in errors) / max(len(errors), 1),
        zeros=zeros / max(entries, 1),
    )


def _sizes_of(backward: Backward) -> tuple[float, float]:
    """Return the size of a pass's loss, and of its gradient. That is inf if it is not measured."""
    gradients = [x.grad for x in backward.leaves or () if x.grad is not None]
    return abs(backward.value), total_norm(gradients) if gradients else math.inf
