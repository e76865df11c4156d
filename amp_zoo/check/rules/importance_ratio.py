"""Find a sampler and a trainer whose probabilities differ by rounding alone, as in RL.

PPO and its kin weigh each sample by exp(log p − log p_old). On the policy's own samples that is 1.
But the two are computed by other kernels, and over a long sequence their rounding errors add up.
"""

import math
from typing import Any

import torch
from torch import Tensor

from amp_zoo.check.examiner import Obstacle
from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.probe.events import Backward
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, Mark, entries_in, needed_for

_CLIP = 0.2  # PPO's usual range, outside which a sample teaches nothing
_HARMFUL_FRACTION = 0.1
_MASKING = ("sum", "mean", "clamp", "mul", "div", "where", "masked_fill", "_to_copy")


class ImportanceRatio(Rule):
    needs_a_recording = True
    kinds = {
        "sampler_mismatch": Kind(
            "A sampler's and a trainer's probabilities differ by rounding",
            "that moves a tenth of the importance ratios by 20% or more",
        )
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: set[Any] = set()

    def after_backward(self, backward: Backward) -> Results:
        if backward.kind in self._seen or not (backward.recording and backward.is_finite):
            return
        self._seen.add(backward.kind)
        recording = backward.recording()
        if recording.dtype is None or (entry := _ratio_in(recording)) is None:
            return
        line = entry.call.users_line or backward.line
        mark = Mark("output", "log ratio", entry.views()[:1])
        items = [*recording.items[: recording.items.index(entry)], mark]
        try:
            errors = self.examiner.measure(Recording(needed_for(items, [mark])), _errors)
        except Obstacle as why:
            yield Gap(line, f"the importance ratio at {line} was not measured, as {why}.")
            return
        if errors is None:
            return
        fraction = float((errors.abs() > math.log1p(_CLIP)).float().mean())
        if fraction < _HARMFUL_FRACTION:
            yield Covered(line, f"The importance ratios at {line} agree with fp32's.")
            return
        cure = "# Compute both log-probabilities in fp32, or weigh by their ratio, truncated."
        if recording.dtype == torch.bfloat16:
            cure = (
                "dtype = torch.float16  # for both; it rounds 8 times finer, and needs a GradScaler"
            )
        yield Finding.at(
            line,
            "sampler_mismatch",
            f"{dtype_name(recording.dtype)} rounds the two log-probabilities differently. That "
            f"alone moves {fraction:.0%} of these ratios by over {_CLIP:.0%} from fp32's, and the "
            f"worst by a factor of {float(errors.abs().max().exp()):.2g}. So samples are clipped "
            "or weighed by chance.",
            cure,
        )


def _ratio_in(recording: Recording) -> Entry | None:
    """Return the `exp` of a value that is trained, minus a like one that is not."""
    trained: set[Block] = set()
    differences: set[Block] = set()
    for entry in entries_in(recording.items):
        op, reads = entry.call.op, entry.reads
        if entry.call.in_backward or not entry.has_graph:
            continue
        if op == "exp" and reads[0] in differences:
            return entry
        if op == "sub" and len(reads) == 2 and (reads[0] in trained) != (reads[1] in trained):
            first, second = entry.views()
            is_alike = first.shape == second.shape and first.shape.numel() > 1
            differences.update(entry.writes if is_alike else ())
        elif op in _MASKING and not differences.isdisjoint(reads):
            differences.update(entry.writes)
        trained.update(entry.writes)
    return None


def _errors(playback: Playback) -> Tensor | None:
    values: list[Tensor] = []
    playback.see_output = lambda _, tensor: values.append(tensor.float().clone())
    playback.as_recorded()
    playback.run(None)
    # Two things that differ in fp32 too are no sampler and trainer, or are no longer on-policy.
    is_on_policy = values[1].abs().nan_to_num(math.inf).median() < 1
    return (values[0] - values[1]).nan_to_num(0) if is_on_policy else None
