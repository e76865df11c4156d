"""Note through which of the user's lines an fp32 script computes its losses, and trains."""

import dataclasses
from typing import Any

from torch import Tensor

from amp_zoo.check.clues import Layers, layers_of
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.under_autocast import is_sparse_product
from amp_zoo.precision.tensors import is_dense
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.probe import ops
from amp_zoo.probe.events import Backward, Forward, Update
from amp_zoo.probe.frames import Line, calling_lines, current_frames, is_users, places_of
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Entry

Stack = tuple[Line, ...]  # the user's running lines, the outermost first

_PASSES_OF_A_KIND = 8  # that are looked through; branches that they miss stay in fp32
_SCALE_FREE = {"alias", "detach", "isinf", "isnan", "sign", "sign_", "zero_", "zeros_like"}


@dataclasses.dataclass
class Seen:
    """Each table has its keys in the order in which they first ran.

    Attributes:
        forwards: Where the ops and module calls ran that a loss depends on.
        backwards: Where backward was called.
        steps: Where an optimiser stepped.
        readers: Where the script read or changed a gradient before a step, as to clip it.
        early_readers: Those that need its true size, where a backward pass and no step came next.
        shared_steps: The lines that step several optimisers after one backward pass.
        bce: The user's lines that compute a binary cross-entropy of probabilities.
        sigmoids: The lines of the sigmoids that give those, or their layers.
        sparse_products: The lines that multiply by a sparse matrix.
        modules: The name under which each file was imported.
    """

    forwards: dict[Stack, None] = dataclasses.field(default_factory=dict)
    backwards: dict[Stack, None] = dataclasses.field(default_factory=dict)
    steps: dict[Stack, None] = dataclasses.field(default_factory=dict)
    readers: dict[Stack, None] = dataclasses.field(default_factory=dict)
    early_readers: dict[Stack, None] = dataclasses.field(default_factory=dict)
    shared_steps: dict[Line, None] = dataclasses.field(default_factory=dict)
    bce: dict[Line, None] = dataclasses.field(default_factory=dict)
    sigmoids: dict[Line | str, Layers | None] = dataclasses.field(default_factory=dict)
    sparse_products: dict[Line, None] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)


class Survey(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.seen = Seen()
        self.has_half = False
        self._stacks: dict[Any, Stack] = {}  # by the tape's entries and outermost calls
        self._passes: dict[Any, int] = {}
        self._has_gradients = False
        self._stepped: dict[Line, int] = {}  # since the last backward pass, each line's optimiser
        self._readers: dict[Stack, None] = {}  # likewise, until a step

    def before_forward(self, forward: Forward) -> None:
        self.has_half |= forward.is_half
        self.recorder.writer.keeps_frozen_calls = forward.has_weights
        self._stacks[forward.call] = self._stack()

    def before_op(self, op: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        writer = self.recorder.writer
        if self.recorder.in_optimizer or writer.outer:
            return None
        if self._has_gradients and any(map(self._is_gradient, ops.op_tensors(args))):
            stack = self._stack()
            self.seen.readers[stack] = None
            if not self._stepped and op.__name__.partition(".")[0] not in _SCALE_FREE:
                self._readers[stack] = None

        def after(result: Any) -> None:
            if writer.newest:
                self._stacks[writer.newest] = self._stack()

        return after

    def after_backward(self, backward: Backward) -> None:
        self.seen.backwards[self._stack()], self._has_gradients = None, True
        self.seen.early_readers |= self._readers
        self._stepped, self._readers = {}, {}
        count = self._passes[backward.kind] = self._passes.get(backward.kind, 0) + 1
        if backward.recording and (count <= _PASSES_OF_A_KIND or self.loop.is_measured_step):
            recording = backward.recording()
            for entry in _computing_the_loss(recording):
                if stack := self._stacks.get(entry.outer or entry):
                    self.seen.forwards[stack] = None
                if entry.call.op == "binary_cross_entropy":
                    self._see_bce(entry, recording)
                elif is_sparse_product(entry) and entry.call.users_line:
                    self.seen.sparse_products[entry.call.users_line] = None

    def after_step(self, update: Update) -> None:
        self.seen.steps[self._stack()], self._readers = None, {}
        if self._stepped.setdefault(update.line, id(update.optimizer)) != id(update.optimizer):
            self.seen.shared_steps[update.line] = None

    def before_next_step(self) -> None:
        self._has_gradients = False
        items = self.recorder.writer.tape.items
        on_tape = {*items, *(x.outer for x in items)}
        self._stacks = {key: x for key, x in self._stacks.items() if key in on_tape}

    def _is_gradient(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self.recorder.writer.tape.gradients

    def _see_bce(self, entry: Entry, recording: Recording) -> None:
        if entry.call.users_line:
            self.seen.bce[entry.call.users_line] = None
        makers = (x.call for x in recording.entries if entry.reads[0] in x.writes)
        if (sigmoid := next(makers, None)) is None or not sigmoid.op.startswith("sigmoid"):
            return
        name, variable = sigmoid.module, self.names.variable_of(sigmoid.module)
        if name and variable and type(self.examiner.modules().get(name)).__name__ == "Sigmoid":
            path = name.removeprefix(variable.name).lstrip(".")
            self.seen.sigmoids[name] = layers_of(variable, [path], recording)
        elif sigmoid.line:
            self.seen.sigmoids[sigmoid.line] = None

    def _stack(self) -> Stack:
        frames = [x for x in current_frames() if is_users(x.f_code.co_filename)]
        # `python -c` starts a spawned process, and has no file to edit.
        frames = [x for x in frames if not x.f_code.co_filename.startswith("<")]
        for frame in frames:
            self.seen.modules[frame.f_code.co_filename] = frame.f_globals.get("__name__", "")
        return tuple(filter(None, (calling_lines([x])[0] for x in places_of(reversed(frames)))))


def _computing_the_loss(recording: Recording) -> list[Entry]:
    """Leave out calls that reach it only through state, as sampling does through BatchNorm's."""
    needed = {block for x in recording.marks("loss") for block in x.reads}
    origins = {x.call.origin for x in recording.entries}  # these count, even behind a random draw
    found = []
    for entry in reversed(recording.entries):
        is_state = entry.outer and not entry.is_choice  # if it writes what was there before
        writes = [x for x in entry.writes if x.values is None or not is_state]
        if entry.reads and (entry.call in origins or not needed.isdisjoint(writes)):
            needed.update(entry.reads)
            found.append(entry)
    return found[::-1]
