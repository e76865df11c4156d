"""Estimate how a script that runs nothing in half would fare in fp16 and in bf16.

It replays recorded ops, so it sees no code after the loss. Nor does it see a `.float()` that does
nothing in fp32, so it may warn of an overflow that the script already prevents.
"""

import collections
import dataclasses
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from amp_zoo.check.examiner import Obstacle
from amp_zoo.check.port.results import Forecast
from amp_zoo.check.record import Results
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.diagnosis.investigation import Investigation
from amp_zoo.diagnosis.playback import Playback
from amp_zoo.diagnosis.report import Report
from amp_zoo.diagnosis.under_autocast import under_autocast
from amp_zoo.probe.calls import Call, is_inside
from amp_zoo.probe.events import Backward, Forward
from amp_zoo.probe.frames import Line, error_text
from amp_zoo.probe.recording import Recording

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_KINDS = 4  # of passes; each costs two diagnoses
_EARLY_STEPS = 4


class Forecaster(Rule):
    """Diagnoses each kind of pass when it comes the second time, if no half has shown by then."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: collections.Counter[Any] = collections.Counter()
        self._once: dict[Any, Recording | None] = {}  # the passes that have not come again
        self._passes: list[tuple[int, list[Forecast]]] = []  # with their FLOPs
        self._obstacle: str | None = None
        self._has_half = False

    @property
    def _applies(self) -> bool:
        return not (self._has_half or self.loop.uses_autocast or self.loop.uses_scaler)

    def before_forward(self, forward: Forward) -> None:
        self._has_half |= forward.is_half
        is_again = self._seen[forward.call.line] == 1
        if self.loop.has_built_optimizer or self.loop.backward_passes:
            is_again = self.loop.backward_passes > 0 and self.loop.step < _EARLY_STEPS
        self._seen[forward.call.line] += 1
        # A teacher counts too, but only once the other rules seem to have no half to judge.
        self.recorder.writer.keeps_frozen_calls = is_again and forward.has_weights and self._applies

    def after_forward(self, forward: Forward) -> None:
        self._has_half |= forward.is_half
        is_inference = not (self.loop.has_built_optimizer or self.loop.backward_passes)
        if is_inference and self.recorder.writer.keeps_frozen_calls and forward.recording:
            self._add(forward.recording())

    def after_backward(self, backward: Backward) -> None:
        if self.loop.backward_passes == 1:
            self._passes, self._obstacle = [], None  # they were of inference
        self._seen[backward.kind] += 1
        if not (self._applies and backward.recording) or self._seen[backward.kind] > 2:
            return
        recording = backward.recording()
        self._has_half |= recording.dtype is not None
        if self._seen[backward.kind] == 1 and len(self._once) < _MOST_KINDS:
            self._once[backward.kind] = recording.kept_for_later()
        elif self._seen[backward.kind] == 2:
            self._once.pop(backward.kind, None)
            self._add(recording)

    def on_end(self) -> Results:
        for recording in filter(None, self._once.values()):
            self._add(recording)
        if not (self._applies and (self.loop.backward_passes or self.recorder.has_seen_a_model)):
            return
        if self._obstacle or not self._passes:
            why = self._obstacle or "no pass was recorded whole"
            yield Note("forecast", f"There is no forecast for AMP, as {why}. --port needs none.")
            return
        flops = [x for x, _ in self._passes]
        for forecasts in zip(*(x for _, x in self._passes), strict=True):
            yield _joined(list(forecasts), flops)

    def _add(self, recording: Recording) -> None:
        if not self._applies or self._obstacle or len(self._passes) >= _MOST_KINDS:
            return
        try:
            self._passes.append((recording.flops, [self._forecast(recording, x) for x in DTYPES]))
        except Obstacle as obstacle:
            self._obstacle = f"a pass could not be run in half: {obstacle}"
        except Exception as error:  # it is only advice, so it must not cost the script its status
            self._obstacle = f"the estimate failed with {error_text(error).rstrip('.')}"

    def _forecast(self, recording: Recording, name: str) -> Forecast:
        def investigate(playback: Playback) -> Report:
            playback.judges_each_weight = False  # at first, many get next to no gradient
            investigation = Investigation(playback, DTYPES[name], evaluates=False)
            report = investigation.report()
            if not (report.healthy or report.findings):
                raise Obstacle(investigation.obstacle or report.symptom)
            return report

        half = under_autocast(recording, DTYPES[name])
        report = self.examiner.measure(half.recording, investigate)
        problems: list[tuple[str | None, ...]]
        problems = [("dtype_error", x.op, x.module, str(x.users_line)) for x in half.raising]
        problems += [(x.kind, x.op, x.module, x.caller or x.location) for x in report.findings]
        modules = self.examiner.modules()
        kept = [x for x in modules if any(fnmatchcase(x, y) for y in report.keep_fp32)]
        found = (x for x in report.findings if x.path and not (x.module and kept))
        lines = {Line(x.path or "", x.span[0] or 0, tuple(x.span[1:])) for x in found}
        lines |= {x.line for x in half.raising if x.line}

        def is_kept(call: Call) -> bool:
            return call.line in lines or any(is_inside(call.module, x) for x in kept)

        def is_half(call: Call) -> bool:  # an RNN is left in fp32 here, but not by cuDNN
            is_rnn = isinstance(modules.get(call.module or ""), nn.RNNBase)
            return call.makes_half or (is_rnn and not is_kept(call))

        half = under_autocast(recording, DTYPES[name], is_kept) if problems else half
        flops = sum(x.call.flops for x in half.recording.entries if is_half(x.call))
        before, after = half.saved_bytes
        return Forecast(
            name,
            not problems,
            [dict(zip(("kind", "op", "module", "location"), x, strict=True)) for x in problems],
            report.keep_fp32,
            flops / recording.flops if recording.flops else None,
            before,
            before - after,
            half.weight_bytes,
        )


def _joined(passes: list[Forecast], flops: list[int]) -> Forecast:
    """Return one forecast for all passes, with the memory of the largest."""
    problems = {(y["kind"], y["location"]): y for x in passes for y in x.problems}
    half = sum((x.half_flops_share or 0) * n for x, n in zip(passes, flops, strict=True))
    return dataclasses.replace(
        max(passes, key=lambda x: x.activation_bytes),
        survives=not problems,
        problems=list(problems.values()),
        keep_fp32=list(dict.fromkeys(y for x in passes for y in x.keep_fp32)),
        half_flops_share=half / sum(flops) if any(flops) else None,
    )
