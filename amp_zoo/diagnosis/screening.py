"""Compare a pass with the fp32 twins that it carried. If they agree, no diagnosis is needed."""

import dataclasses
import math

import torch

from amp_zoo.diagnosis.measure import LEAST_TOLERANCE, is_a_real_gradient
from amp_zoo.diagnosis.outputs import Output
from amp_zoo.diagnosis.values import ratio
from amp_zoo.probe.recording import Recording

_MARGIN = (
    0.6  # of the diagnoser's least tolerance, as a twin takes the script's side of all choices
)
_FLIPPED = 0.02  # the fraction of a choice's results that near ties always explain


@dataclasses.dataclass(frozen=True)
class Screening:
    """What the twins show.

    Attributes:
        agrees: Whether every error is so small that no diagnosis could find a fault.
        gradient_error: Relative to fp32. None if the pass has no gradients.
    """

    agrees: bool
    gradient_error: float | None


def screen(recording: Recording) -> Screening | None:
    """Return what a pass's twins show, or None if it had none throughout."""
    marks = [x for kind in ("loss", "output", "gradient") for x in recording.marks(kind)]
    if not all(x.has_twins for x in recording.entries) or not all(x.measured for x in marks):
        return None
    agrees, has_integers = True, bool(recording.shaping_choices())
    for mark in marks:
        if mark.kind != "gradient" and mark.measured and not mark.measured[0].is_complex():
            own, exact = (Output(mark.views[0].shape, x, True, None) for x in mark.measured)
            has_integers |= own.is_discrete
            own = own if own.is_discrete else dataclasses.replace(own, sample=own.sample.float())
            is_finite = own.is_discrete or bool((own.sample < math.inf).all())
            agrees &= is_finite and exact.error_of(own) < _MARGIN * LEAST_TOLERANCE[mark.kind]
    flips = [float(x.flips) for x in recording.entries if x.flips is not None]
    # One choice that flips can change many integers that follow from it.
    agrees &= max(flips, default=0) <= (0 if has_integers else _FLIPPED)
    if not (gradients := recording.marks("gradient")):
        return Screening(agrees, None)
    norms = [norm for x in gradients for norm in x.measured or ()]
    rows = torch.stack([x.to(norms[0].device) for x in norms]).view(-1, 3).tolist()
    gap, size = (math.hypot(*(row[column] for row in rows)) for column in (0, 1))
    agrees &= size > 0 and gap / size < _MARGIN * LEAST_TOLERANCE["gradient"]
    counts = [max(x.views[0].shape.numel(), 1) for x in gradients]
    for (own_gap, own_size, size_in_half), count in zip(rows, counts, strict=True):
        if is_a_real_gradient(own_size, size_in_half, size * math.sqrt(count / sum(counts))):
            agrees &= own_gap / own_size < _MARGIN * LEAST_TOLERANCE["parameter"]
    return Screening(agrees, ratio(gap, size))
