"""Compare inference and evaluation with fp32: the first calls of a model, and what is read of them.

The twins run on through those calls, so they follow a sampling loop or a KV cache.
"""

import collections
from typing import Any

from torch import Tensor, nn

from amp_zoo.check.examiner import Examination
from amp_zoo.check.record import Covered, Gap, Results
from amp_zoo.check.rules.model_kinds import MODEL_KINDS
from amp_zoo.check.rules.rule import WRECKING_KINDS, Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.diagnosis.screening import screen
from amp_zoo.diagnosis.values import is_finite
from amp_zoo.probe.events import Forward
from amp_zoo.probe.frames import Line, running_lines, users_line
from amp_zoo.probe.recording import Recording

WITHOUT_GRADIENTS = "This is a pass without gradients. "
_MOST_KINDS = 64  # of calls and reads that are compared with fp32
_CALLS, _CALLS_IF_LIGHT = 32, 2  # of each kind
_CHEAP_FLOPS = 1e10  # up to which a value that has no twin is diagnosed all the same
_MANY_LAYERS, _FEW_BATCHES = 10, 30
_NOTABLE_ERROR = 0.05
_AGREE = (
    "Inference and evaluation: their first calls, and what is read of them, are as near to fp32 as "
    "ordinary rounding allows."
)


class ForwardPasses(Rule):
    kinds = MODEL_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: collections.Counter[Any] = collections.Counter()  # by kind of call or read
        self._explained: dict[Any, float] = {}  # the twins' error that a diagnosis accounts for
        self._farthest: dict[Line, float] = {}  # the error that a note has told of
        self._weights: list[Any] = []  # of the latest call
        self._too_early: set[Any] = set()
        self._before: tuple[bool, bool] | None = None  # whether ops and twins were kept before ours
        self._without_backward: tuple[Any, Line] | None = None  # while the script has run none

    def before_forward(self, forward: Forward) -> None:
        self._weights = []
        if forward.grad_enabled:
            self.recorder.keeps_values = False
        elif self._is_wanted(_kind_of(forward)) and not self._is_too_early(forward):
            recorder = self.recorder
            self._before = self._before or (recorder.is_recording, recorder.writer.keeps_twins)
            recorder.record(with_twins=True)
            recorder.keeps_values = True
        else:
            self._stop_following()

    def after_forward(self, forward: Forward) -> Results:
        kind, line = _kind_of(forward), forward.call.line
        self.loop.has_inferred |= forward.has_weights and not self.loop.has_built_optimizer
        if forward.has_graph:
            if forward.is_half and not self.loop.backward_passes:
                self._without_backward = forward.recording and forward.recording(), line
        elif not (forward.is_half and forward.outputs):
            self._counts[kind] = _CALLS
        elif self._is_wanted(kind) and not self._is_too_early(forward):
            if forward.recording is None and not self._counts[kind]:  # frozen, but autograd is on
                self.recorder.record()
                yield _gap(kind, line, "it ran while nothing was recorded")
            elif forward.recording and all(map(is_finite, forward.outputs.values())):
                yield from self._compare_call(forward, forward.recording())
        elif kind not in self._counts and len(self._counts) >= _MOST_KINDS:
            yield Gap("forwards", f"over {_MOST_KINDS} kinds of calls run without gradients.")

    def on_read(self, tensor: Tensor) -> Results:
        kind, line = running_lines(), users_line()
        if not (self._is_wanted(kind) and is_finite(tensor)):
            return
        recording = self.recorder.recording_of(tensor, f"what the script reads at {line}")
        is_training = self.loop.has_built_optimizer or self.loop.backward_passes
        if recording is None or (is_training and recording.has_graph):
            self._counts[kind] = _CALLS  # such as the loss, which is compared with its gradients
        elif recording.has_twins or recording.flops < _CHEAP_FLOPS:
            self.loop.has_inferred = True
            yield from _verdict(kind, line, self._compare(kind, recording, line, ""))

    def before_backward(self, backward: Any) -> None:
        self._without_backward, self._before, self.recorder.keeps_values = None, None, False

    def on_end(self) -> Results:
        """Examine inference that leaves autograd on."""
        recording, line = self._without_backward or (None, None)
        if recording and line and not self.record.findings:
            yield from _verdict(line, line, self.examiner.examine(recording, line))

    def _is_wanted(self, kind: Any) -> bool:
        if kind not in self._counts and len(self._counts) >= _MOST_KINDS:
            return False
        most = _CALLS if self.recorder.always_records else _CALLS_IF_LIGHT
        return self._counts[kind] < most and not self.record.has_found(*WRECKING_KINDS)

    def _is_too_early(self, forward: Forward) -> bool:
        return _kind_of(forward) in self._too_early and is_unconverged(forward.module)

    def _stop_following(self) -> None:
        if self._before is not None:
            (was_recording, had_twins), self._before = self._before, None
            self.recorder.keeps_values = False
            if not was_recording:
                self.recorder.stop_recording()
            elif not (had_twins and self.loop.has_built_optimizer):
                self.recorder.writer.drop_twins()

    def _compare_call(self, forward: Forward, recording: Recording) -> Results:
        kind, line = _kind_of(forward), forward.call.line
        is_first = not self._counts[kind]
        result = self._compare(kind, recording, line, WITHOUT_GRADIENTS)
        if result and (result.has_fault or result.obstacle) and is_unconverged(forward.module):
            self._too_early.add(kind)
            del self._counts[kind], self._explained[kind]
            yield too_early(line)
            return
        if is_first:
            # What is kept holds its weights weakly, and a throw-away model's result is read next.
            self._weights = [x.values for x in recording.blocks if x.is_weight]
            self.examiner.keep(kind, recording)
        yield from _verdict(kind, line, result)

    def _compare(
        self, kind: Any, recording: Recording, line: Line, lead: str
    ) -> Examination | None:
        """Compare a result. It is diagnosed unless an earlier one of its kind was as far off."""
        self._counts[kind] += 1
        if recording.dtype is None and not recording.unseen:
            return None
        screening = screen(recording)
        is_worse = screening and screening.excess > 2 * self._explained.get(kind, 0)
        result = Examination()
        if is_worse or kind not in self._explained:
            result = self.examiner.examine(recording, line, lead)
            self._explained[kind] = max(screening.excess if screening else 0, 0.5)
        if result.has_fault or result.obstacle:
            self._counts[kind] = _CALLS
        elif screening and screening.output_error > self._farthest.get(line, _NOTABLE_ERROR):
            self._farthest[line] = screening.output_error
            text = (
                f"In half, {screening.worst_output} is up to {screening.output_error:.0%} off "
                "fp32's. No op is to blame, as rounding the weights alone moves it about as far."
            )
            result.results.append(Note(f"far off at {line}", text))
        return result


def _kind_of(forward: Forward) -> Any:
    return forward.call.line, forward.signature, forward.call.in_autocast, forward.has_half_weights


def _gap(kind: Any, line: Line, why: str) -> Gap:
    return Gap(kind, f"the result at {line} was not compared with fp32, as {why.rstrip('.')}.")


def _verdict(kind: Any, line: Line, result: Examination | None) -> Results:
    if result is None:
        return
    yield from result.results
    if result.obstacle:
        yield _gap(kind, line, result.obstacle)
    else:
        yield Covered(kind, None if result.has_fault else _AGREE)


def too_early(line: Line) -> Note:
    text = f"The evaluation at {line} says nothing yet, as BatchNorm has seen too few batches."
    return Note("early_evaluation", text)


def is_unconverged(model: nn.Module) -> bool:
    """Return whether a deep model is in eval mode before its BatchNorm statistics converge."""
    if model.training:
        return False
    counts = [x for name, x in model.named_buffers() if name.endswith("num_batches_tracked")]
    return len(counts) >= _MANY_LAYERS and 0 < int(counts[0]) < _FEW_BATCHES
