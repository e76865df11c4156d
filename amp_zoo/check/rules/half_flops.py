"""Measure how much really runs in half, and find a forward pass that autocast does not reach."""

import collections
from typing import Any

import torch

from amp_zoo.check.record import Dtypes, HalfShare, Results, Withdrawn
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.trace import count_half_flops
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.probe.events import Backward, Forward, Update
from amp_zoo.probe.frames import Line
from amp_zoo.probe.recording import Recording

_STEP_TO_JUDGE = 10  # by then each kind of pass has been seen
_NO_GAIN, _NOTHING, _LITTLE_GAIN = 0.2, 0.1, 0.5


class HalfFlops(Rule):
    kinds = {
        "forward_outside_autocast": Kind(
            "The model runs outside autocast", "under 20% of the FLOPs run in half"
        ),
        "nothing_in_half": Kind(
            "Autocast is switched off inside, or meets float64",
            "under 10% of the FLOPs run in half",
        ),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counted: set[Any] = set()
        self._half = self._total = self._float8 = 0  # the total is without float8
        # The forward FLOPs in fp32, by line and by whether autocast was on there.
        self._fp32: collections.Counter[tuple[Line, bool]] = collections.Counter()
        self._layers: dict[str, torch.dtype] = {}  # each layer's output dtype
        self._disabled_block: Line | None = None
        self._is_inference = True

    def on_autocast_disabled(self, line: Line) -> None:
        self._disabled_block = self._disabled_block or line

    def after_forward(self, forward: Forward) -> Results:
        """Until the first backward pass, the figures are those of inference."""
        is_new = self._is_inference and forward.call.line not in self._counted
        if is_new and forward.recording and forward.is_half and not forward.has_graph:
            self._counted.add(forward.call.line)
            yield from self._count(forward.recording(), forward.call.line)

    def after_backward(self, backward: Backward) -> Results:
        if backward.kind in self._counted or not backward.recording or backward.recording().unseen:
            return
        if self._is_inference:
            self._is_inference, self._half, self._total, self._float8 = False, 0, 0, 0
            self._fp32.clear()
            self._layers.clear()
        self._counted.add(backward.kind)
        yield from self._count(backward.recording(), backward.line)
        loss = dtype_name(backward.recording().marks("loss")[0].views[0].dtype)
        on_purpose = " (autocast computes losses in fp32 on purpose)"
        yield Dtypes("loss", loss + on_purpose * (loss == "fp32" and self._half > 0))

    def _count(self, recording: Recording, default: Line) -> Results:
        modules = self.examiner.modules()
        dtypes = {x.name: [view.dtype for view in x.views] for x in recording.marks("leave")}
        in_float8 = set(recording.float8_matmuls())
        entries = [x for x in recording.entries if x not in in_float8]
        half, total = count_half_flops((x.call for x in entries), dtypes, modules)
        if float8 := sum(x.call.flops for x in in_float8):
            self._float8 += float8
            yield from _on_float8(float8 / (total + float8))
        self._half, self._total = self._half + half, self._total + total
        if self._total or self._float8:
            yield HalfShare(self._half / (self._total + self._float8))
        for entry in entries:
            if (call := entry.call).flops and not (call.makes_half or call.in_backward):
                place = entry.outer or entry
                line = entry.outer.line if entry.outer else call.users_line
                line = default if line is None or line.is_in_library else line
                self._fp32[line, place.in_autocast] += call.flops
        self._layers |= {
            k: x[0] for k, x in dtypes.items() if x and isinstance(modules.get(k), LAYERS)
        }
        if counts := collections.Counter(self._layers.values()).most_common():
            text = ", ".join(f"{dtype_name(dtype)} in {count}" for dtype, count in counts)
            yield Dtypes("layer outputs", f"{text} (convolutions, linear layers and RNNs)")

    def after_step(self, update: Update) -> Results:
        if self.loop.steps == _STEP_TO_JUDGE:
            yield from self.on_end()

    def on_end(self) -> Results:
        loop, share = self.loop, self._half / self._total if self._total else 1.0
        if share >= _LITTLE_GAIN or self._float8 or not self._fp32:
            yield Withdrawn("half_flops")
            return
        (line, had_autocast), _ = self._fp32.most_common(1)[0]
        ran = f"{share:.0%} of the FLOPs ran in half"
        if not (loop.uses_autocast or loop.uses_scaler):
            yield Note("half_flops", f"The script enters no enabled autocast block: {ran}.")
        elif share < _NO_GAIN and not (had_autocast or self._is_inference):
            device = self.recorder.device_type
            is_other_device = loop.uses_autocast and device not in self.recorder.autocast_devices
            cause = "This forward pass runs outside autocast"
            cause += ", whose block names another device than the model's" * is_other_device
            yield Finding.at(
                line,
                "forward_outside_autocast",
                f"{cause}, so it stays in fp32: {ran}. AMP saves neither time nor memory.",
                f'with torch.autocast("cuda"):\n    {line.source}\n    ...  # and the loss',
                step=0,
            )
        elif share < _NOTHING and torch.float64 in self._layers.values():
            detail = f"This forward pass is in float64, which autocast leaves alone: {ran}."
            yield Finding.at(
                line, "nothing_in_half", detail, "model.float()  # and its inputs", step=0
            )
        elif share < _NOTHING and self._disabled_block:
            yield Finding.at(
                self._disabled_block,
                "nothing_in_half",
                f"This switches autocast off for most of the forward pass at {line}: {ran}.",
                "# Disable autocast only around the fragile ops, not around the large layers.",
                step=0,
            )
        else:
            yield Note("half_flops", f"Only {ran}. Most of the rest is in the call at {line}.")


def _on_float8(fraction: float) -> Results:
    yield Dtypes("matmuls", f"float8 in {fraction:.0%} of the FLOPs")
    yield Note(
        "float8",
        f"{fraction:.0%} of the FLOPs ran in float8, as torchao's layers do. Its own rounding and "
        "scaling are taken as meant, and were not compared with fp32. The half around it was.",
    )
