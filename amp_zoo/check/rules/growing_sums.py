"""Say how much larger a run can be before a sum in fp16 overflows. People check a small one."""

import torch

from amp_zoo.check.record import Results
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.probe.events import Backward, Forward
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Entry

_LIMIT = torch.finfo(torch.float16).max
_FEWEST_TERMS = 64
_NOTABLE_HEADROOM = 256  # an image 16 times as wide and as high


class GrowingSums(Rule):
    needs_a_recording = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._highest = _LIMIT / _NOTABLE_HEADROOM

    def after_forward(self, forward: Forward) -> Results:
        if forward.recording and not forward.has_graph and self.recorder.writer.keeps_twins:
            yield from self._note(forward.recording())

    def after_backward(self, backward: Backward) -> Results:
        if backward.recording and self.recorder.writer.keeps_twins:
            yield from self._note(backward.recording())

    def _note(self, recording: Recording) -> Results:
        # A product with a weight sums over channels, which are as many at any size.
        weights = {x for x in recording.blocks if x.is_weight}
        for entry in recording.entries:
            if not weights.isdisjoint(entry.reads):
                weights.update(entry.writes if entry.call.is_cast else ())
            elif entry.extremes and (terms := _terms_of(entry)) >= _FEWEST_TERMS:
                peak = max(abs(float(x)) for x in entry.extremes)
                if self._highest < peak < _LIMIT:
                    self._highest = peak
                    yield Note(
                        "growing_sum",
                        f"The {entry.call.friendly_op} at {entry.call.users_line} adds up {terms} "
                        f"values in fp16, and reaches {peak:.3g}. If those are pixels, tokens or "
                        f"samples, it overflows from about {_LIMIT / peak:.2g} times this many.",
                    )


def _terms_of(entry: Entry) -> int:
    """Return how many values go into each of an op's results."""
    views, result = entry.views(), next(filter(None, entry.results), None)
    if entry.call.flops and result:
        return entry.call.flops // (2 * max(result.shape.numel(), 1))
    return views[-1].shape.numel() // max((result or views[0]).shape.numel(), 1)
