"""Compare a pass with the fp32 twins that it carried. If they agree, no diagnosis is needed."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from amp_zoo.diagnosis.measure import LEAST_TOLERANCE, is_a_real_gradient
from amp_zoo.diagnosis.outputs import Output
from amp_zoo.diagnosis.values import is_finite
from amp_zoo.probe.ops import widened
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Mark

_MARGIN = (
    0.6  # of the diagnoser's least tolerance, as a twin takes the script's side of all choices
)
_FLIPPED = 0.02  # the fraction of a choice's results that near ties always explain


@dataclasses.dataclass(frozen=True)
class Screening:
    """What the twins show.

    Attributes:
        excess: The largest error, as a multiple of what is surely harmless.
        gradient_error: Relative to fp32. None if the pass has no gradients.
        worst_output: The name of the output that is farthest off, by `output_error`.
    """

    excess: float
    gradient_error: float | None = None
    worst_output: str | None = None
    output_error: float = 0.0

    @property
    def agrees(self) -> bool:
        """Whether every error is so small that no diagnosis could find a fault."""
        return self.excess < 1


def screen(recording: Recording) -> Screening | None:
    """Return what a pass's twins show, or None if it had none throughout."""
    marks = [x for kind in ("loss", "output") for x in recording.marks(kind)]
    gradients = recording.marks("gradient")
    if not (recording.has_twins and all(x.measured for x in (*marks, *gradients))):
        return None
    errors: list[tuple[str, float, str]] = [(x.kind, _error_of(x), x.name) for x in marks]
    errors += [(kind, error, "") for kind, error in _gradient_errors(gradients)]
    excesses = [error / (_MARGIN * LEAST_TOLERANCE[kind]) for kind, error, _ in errors]
    # One choice that flips can change many integers that follow from it.
    has_integers = not all(x.views[0].dtype.is_floating_point for x in marks)
    flips = max((float(x.flips) for x in recording.entries if x.flips is not None), default=0)
    is_delicate = flips and (has_integers or recording.shaping_choices())
    excesses.append(max(flips / _FLIPPED, 1 if is_delicate or recording.has_lost_angles else 0))
    output_error, name = max(
        ((x, name) for kind, x, name in errors if kind == "output"), default=(0, None)
    )
    gradient_error = next((x for kind, x, _ in errors if kind == "gradient"), None)
    excess = math.inf if any(map(math.isnan, excesses)) else max(excesses)
    return Screening(excess, gradient_error, name, output_error)


def _error_of(mark: Mark) -> float:
    samples = (x.abs() if x.is_complex() else x for x in mark.measured or ())
    own, exact = (Output(mark.views[0].shape, widened(x), True, None) for x in samples)
    return exact.error_of(own) if is_finite(own.sample) else math.inf


def _gradient_errors(marks: list[Mark]) -> Iterator[tuple[str, float]]:
    """Yield the whole gradient's error, and each weight's. It waits for the device once."""
    if not marks:
        return
    norms = [norm for x in marks for norm in x.measured or ()]
    rows = torch.stack([x.to(norms[0].device) for x in norms]).view(-1, 3).tolist()
    gap, size = (math.hypot(*(row[column] for row in rows)) for column in (0, 1))
    yield "gradient", gap / size if size else math.inf
    counts = [max(x.views[0].shape.numel(), 1) for x in marks]
    typical = size / math.sqrt(sum(counts))
    for (own_gap, own_size, size_in_half), count in zip(rows, counts, strict=True):
        if is_a_real_gradient(own_size, size_in_half, typical * math.sqrt(count)):
            yield "parameter", own_gap / own_size
