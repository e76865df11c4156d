"""Measure what backward loses: with too low a loss scale or none, or inside an autocast block."""

import math
from typing import Any

import torch
from torch.amp import GradScaler

from amp_zoo.check.events import Backward, Rule, total_norm
from amp_zoo.check.replay.examination import Examination, gap_between, has_finite_gradients
from amp_zoo.check.rules.cures import Words, statement
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.values import dtype_name

_LOW_SCALE = 1024
_SHRUNK = 8  # for a gradient; a squared error falls by the square
_FACTORS = (2.0**24, 2.0**16, 2.0**8)
_KINDS = ("no_loss_scaling", "loss_scale_too_low")


class GradientRange(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._disabled_scaler: Line | None = None
        # For each fp16 pass, its loss and its gradient's norm when it was last measured.
        self._sizes: dict[Line, tuple[float, float]] = {}

    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None:
        if not scaler.is_enabled():
            self._disabled_scaler = line

    def is_due(self, backward: Backward) -> bool:
        """Return whether to try a low scale again, as the gradients have shrunk since."""
        is_low = backward.scale < _LOW_SCALE and not self.journal.has_found(*_KINDS)
        if not is_low or backward.line not in self._sizes:
            return False
        (loss, norm), (old_loss, old_norm) = _sizes_of(backward), self._sizes[backward.line]
        return loss * _SHRUNK**2 < old_loss or norm * _SHRUNK < old_norm < math.inf

    def check_underflow(self, examination: Examination, backward: Backward) -> None:
        """Compare the gradients at the script's scale with those at a higher one."""
        if examination.dtype != torch.float16:
            return
        self._sizes[backward.line] = _sizes_of(backward)
        if self.journal.has_found("unscaled_backward"):
            return
        own = examination.as_run(backward.scale)
        if not has_finite_gradients(own):
            return
        higher = (examination.as_run(backward.scale * x) for x in _FACTORS)
        better = next(filter(has_finite_gradients, higher), own)
        gap = gap_between(own, better)
        self.journal.checked[type(self).__name__] = "The gradients do not underflow in fp16."
        if not gap.is_harmful:
            if backward.scalings == {0} and not self.journal.uses_scaler:
                self.journal.note(
                    "no_loss_scaling",
                    "fp16 runs with no working GradScaler. So far that costs only "
                    f"{gap.error:.2%} of the gradient, but smaller gradients would round to 0.",
                )
            return
        evidence = (
            f"Beside the same pass at a scale of {better.scale:g}, {gap.zeros:.0%} of the "
            f"gradient's entries are 0, and it is {gap.error:.0%} off."
        )
        if backward.scalings == {0}:
            self._find_no_scaling(backward, evidence)
        else:
            self.journal.find(
                "loss_scale_too_low",
                backward.line,
                f"At a loss scale of {backward.scale:g}, the gradients underflow. {evidence}",
                f"scaler = torch.amp.GradScaler(init_scale={better.scale})  # and let it adapt",
            )

    def _find_no_scaling(self, backward: Backward, evidence: str) -> None:
        words = Words()
        cure = f"scaler = torch.amp.GradScaler()\n{words.scaled_backward(backward.line)}\n"
        cure += f"{words.step}\n{words.update}"
        line, cause = backward.line, "This fp16 loss is not scaled"
        if self._disabled_scaler and not self.journal.uses_scaler:
            line, cause = self._disabled_scaler, "This scaler is disabled, but autocast runs fp16"
            cure = "torch.amp.GradScaler(enabled=True)  # whenever autocast runs fp16"
        detail = f"{cause}, so small gradients round to 0. {evidence}"
        self.journal.find("no_loss_scaling", line, detail, cure)

    def check_backward_autocast(self, examination: Examination, backward: Backward) -> bool:
        """Compare backward inside the autocast block with outside. Return whether it harms."""
        harm = None
        for scale in (backward.scale, backward.scale / 2**8, backward.scale / 2**16):
            examination.backward_autocast = None
            outside = examination.as_run(scale)
            examination.backward_autocast = backward.autocast
            if not has_finite_gradients(outside):
                continue
            inside = examination.as_run(scale)
            if has_finite_gradients(inside):
                gap = gap_between(inside, outside)
                harm = f"The gradient is {gap.error:.0%} off" if gap.is_harmful else harm
                harm = harm if gap.is_harmful or backward.scalings == {0} else None
                break
            harm = "The gradient is not finite"
            if backward.scalings == {0}:  # no scaler would lower the scale
                break
        assert backward.autocast is not None
        if harm is None:
            text = f"backward() at {backward.line} runs inside autocast. That did no harm here."
            self.journal.note("backward_inside_autocast", text)
            return False
        self.journal.find(
            "backward_inside_autocast",
            backward.line,
            "backward() runs inside autocast, so the matmuls that ran forward in fp32 run backward "
            f"in {dtype_name(backward.autocast)}. {harm}, where outside the block it is right.",
            "with torch.autocast(...):\n    loss = ...\n"
            f"{statement(backward.line, 'loss.backward()')}  # after the block",
        )
        return True


def _sizes_of(backward: Backward) -> tuple[float, float]:
    """Return the size of a pass's loss, and of its gradient. That is inf if it is not measured."""
    gradients = [x.grad for x in backward.leaves or () if x.grad is not None]
    return abs(backward.value), total_norm(gradients) if gradients else math.inf
