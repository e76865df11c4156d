"""Measure how much really runs in half, and find a forward pass that autocast does not reach."""

import collections
from typing import Any

from amp_zoo.check.events import Backward, Rule, Update
from amp_zoo.check.replay.examination import Examination
from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.subject import Outcome
from amp_zoo.diagnosis.values import dtype_name

_STEP_TO_JUDGE = 10  # by then each kind of pass has been seen
_NO_GAIN, _NOTHING, _LITTLE_GAIN = 0.2, 0.1, 0.5


class HalfFlops(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._half = self._total = 0.0
        # The forward FLOPs in fp32, by line and by whether autocast was on there.
        self._fp32: collections.Counter[tuple[Line, bool]] = collections.Counter()
        self._layers: dict[int, str] = {}  # each layer's output dtype, by its id
        self._disabled_block: Line | None = None
        self._has_doubles = False

    def on_autocast_disabled(self, line: Line) -> None:
        if "autocast" in line.source:  # and not an fp32 set's, or a library's
            self._disabled_block = self._disabled_block or line

    def add(self, examination: Examination, outcome: Outcome, backward: Backward) -> None:
        """Count in a traced pass."""
        total = sum(call.flops for call in outcome.trace.calls)
        self._total += total
        self._half += total * outcome.trace.half_flops_fraction()
        self.journal.half_flops_share = self._half / self._total if self._total else None
        for node, flops in examination.fp32_flops.items():
            line = backward.line if node.line.is_in_library else node.line
            self._fp32[line, node.setting.autocast is not None] += flops
        for name, module in examination.replay.root.named_modules():
            if isinstance(module, LAYERS) and (dtypes := outcome.trace.output_dtypes.get(name)):
                self._layers[id(module)] = dtype_name(dtypes[0])
        self._has_doubles |= "float64" in self._layers.values()
        counts = collections.Counter(self._layers.values()).most_common()
        if counts:
            text = ", ".join(f"{dtype} in {count}" for dtype, count in counts)
            self.journal.dtypes["layer outputs"] = f"{text} (convolutions, linear layers and RNNs)"
        loss = dtype_name(outcome.loss_dtypes["loss"])
        on_purpose = " (autocast computes losses in fp32 on purpose)"
        self.journal.dtypes["loss"] = loss + on_purpose * (loss == "fp32" and self._half > 0)

    def after_step(self, update: Update) -> None:
        if self.journal.steps == _STEP_TO_JUDGE:
            self.on_end()

    def on_end(self) -> None:
        journal, share = self.journal, self.journal.half_flops_share
        if share is None or share >= _LITTLE_GAIN or not self._fp32:
            journal.notes.pop("half_flops", None)
            return
        (line, had_autocast), _ = self._fp32.most_common(1)[0]
        ran = f"{share:.0%} of the FLOPs ran in half"
        if not (journal.uses_autocast or journal.uses_scaler):
            journal.note("half_flops", f"The script enters no enabled autocast block: {ran}.")
        elif share < _NO_GAIN and not had_autocast:
            device = self.recorder.device_type
            is_other_device = journal.uses_autocast and device not in self.recorder.autocast_devices
            cause = "This forward pass runs outside autocast"
            cause += ", whose block names another device than the model's" * is_other_device
            journal.find(
                "forward_outside_autocast",
                line,
                f"{cause}, so it stays in fp32: {ran}. AMP saves neither time nor memory.",
                f'with torch.autocast("cuda"):\n    {line.source}\n    ...  # and the loss',
                step=0,
            )
        elif share < _NOTHING and self._has_doubles:
            detail = f"This forward pass is in float64, which autocast leaves alone: {ran}."
            journal.find("nothing_in_half", line, detail, "model.float()  # and its inputs", step=0)
        elif share < _NOTHING and self._disabled_block:
            journal.find(
                "nothing_in_half",
                self._disabled_block,
                f"This switches autocast off for most of the forward pass at {line}: {ran}.",
                "# Disable autocast only around the fragile ops, not around the large layers.",
                step=0,
            )
        else:
            journal.note("half_flops", f"Only {ran}. Most of the rest is in the call at {line}.")
