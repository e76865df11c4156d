"""Count the casts of a pass, and note those that only cost time. No speed-up is predicted."""

import collections
from collections.abc import Iterable
from typing import Any

import torch

from amp_zoo.check.record import Dtypes, Results
from amp_zoo.check.report import in_megabytes
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.finding import Note, counted
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.events import Forward
from amp_zoo.probe.frames import UNKNOWN, Line
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Entry

_REPEATS = 3  # the call that is counted, as only the first in a block may have to cast
_NOTABLE = 0.4  # of the bytes that a forward pass writes


class Casts(Rule):
    needs_a_recording = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._block = UNKNOWN
        self._calls: collections.Counter[Any] = collections.Counter()
        self._most_written = 0

    def on_autocast(self, line: Line) -> None:
        self._block = line

    def after_forward(self, forward: Forward) -> Results:
        if not (forward.recording and forward.has_weights and forward.is_half):
            return
        key = forward.call.line, forward.signature
        self._calls[key] += 1
        if self._calls[key] not in (1, _REPEATS):
            return
        recording = forward.recording()
        entries = [x for x in recording.entries if x.outer is forward.call]
        casts = [x for x in entries if x.changes_float_dtype]
        if not casts:
            return
        written = max(_written(entries), 1)
        if written >= self._most_written:
            self._most_written, fraction = written, _written(casts) / written
            text = f"{len(casts)} in a forward pass, {fraction:.0%} of the bytes that it writes"
            yield Dtypes("casts", text)
        if forward.call.in_autocast:
            yield from self._notes(forward, recording, casts, written, self._calls[key])

    def _notes(
        self, forward: Forward, recording: Recording, casts: list[Entry], written: int, call: int
    ) -> Results:
        weights, name = list(forward.module.parameters()), forward.name
        of_weights = set(recording.weight_casts()).intersection(casts)
        of_values = [x for x in casts if x not in of_weights]
        is_trained = self.loop.has_built_optimizer and any(x.requires_grad for x in weights)
        dtype = self.recorder.autocast or torch.float16
        if all(x.dtype in HALF_DTYPES for x in weights) and not is_trained:
            text = (
                f"{name} is half already, so the autocast block at {self._block} cannot speed it "
                f"up. It runs norms and the like in fp32, with {counted(len(casts), 'cast')} in "
                "each call. Check the script without the block."
            )
            yield Note(f"autocast around {name}", text)
        elif call == _REPEATS and not is_trained and _written(of_weights) > _NOTABLE * written:
            size = _written(of_weights)
            text = (
                f"Under the autocast block at {self._block}, each call at {forward.call.line} "
                f"casts {len(of_weights)} fp32 weights that never change ({in_megabytes(size)}, "
                f"{size / written:.0%} of the bytes that it writes). Cast them once, with "
                f"{name}.to({dtype}), or use larger batches."
            )
            yield Note(f"repeated casts of {name}", text)
        elif _written(of_values) > _NOTABLE * written:
            lines = collections.Counter(str(x.call.users_line) for x in of_values).most_common(1)
            text = (
                f"Values go back and forth between fp32 and half in {name}: {len(of_values)} casts "
                f"are {_written(of_values) / written:.0%} of the bytes that a call writes. Most "
                f"are at {lines[0][0]}."
            )
            yield from [Note(f"casts in {name}", text)] * (len(of_values) >= 8)


def _written(entries: Iterable[Entry]) -> int:
    return sum(block.size for x in entries for block in x.writes)
