"""Say who holds the device's memory, as AMP shrinks only the activations."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_zoo.check.record import Memory, Results
from amp_zoo.check.report import in_megabytes
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.diagnosis.finding import Note
from amp_zoo.precision.tensors import tensors_in
from amp_zoo.probe.events import Backward, Forward, Update, parameters_of
from amp_zoo.probe.frames import UNKNOWN, Line
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.names import homes_of
from amp_zoo.probe.tape import Entry

_ACTIVATIONS, _COPIES = "activations and data", "half copies of weights"
_MEASURED_PASSES = 3  # of each kind; the optimiser's state is there from the second


class MemoryOwners(Rule):
    needs_a_recording = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._block = UNKNOWN
        self._passes: dict[Any, int] = {}
        self._owners: dict[str, int] = {}
        self._before_backward: dict[str, int] | None = None
        self._has_trained = False  # since the newest model came
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The models that have not run since another came, with their names and the line of that.
        self._idle: weakref.WeakKeyDictionary[nn.Module, tuple[str, Line]]
        self._idle = weakref.WeakKeyDictionary()

    def on_autocast(self, line: Line) -> None:
        self._block = line

    def on_optimizer_built(self, optimizer: Optimizer, line: Line) -> None:
        self._see_newcomer()

    def before_forward(self, forward: Forward) -> None:
        if forward.has_weights and self.recorder.counts_bytes:
            if forward.module not in self._models:
                self._see_newcomer()
                self._models.add(forward.module)
                live_bytes.add(_tensors_of([forward.module]))
            self._idle.pop(forward.module, None)

    def after_forward(self, forward: Forward) -> Results:
        if not (self._has_trained or forward.has_graph) and self._is_due(forward.call.line):
            casts = forward.recording().weight_casts() if forward.recording else []
            yield self._with_copies(self._measure(live_bytes.peak), casts)

    def before_backward(self, backward: Backward) -> None:
        """The end of the forward pass is when most activations are alive."""
        self._has_trained = True
        is_due = backward.recording and self._is_due(backward.kind)
        self._before_backward = self._measure(live_bytes.now) if is_due else None

    def after_backward(self, backward: Backward) -> Results:
        if self._before_backward and backward.recording:
            recording = backward.recording()
            saved = {block for x in recording.entries if x.call.in_backward for block in x.reads}
            casts = [x for x in recording.weight_casts() if x.writes[0] in saved]
            yield self._with_copies(self._before_backward, casts)

    def after_update(self, update: Update) -> None:
        if self.recorder.counts_bytes and max(self._passes.values(), default=0) < _MEASURED_PASSES:
            live_bytes.add(tensors_in(list(update.optimizer.state.values())))

    def on_memory_read(self, line: Line) -> Results:
        if not (total := sum(self._owners.values())):
            return
        text = f"Of the memory that is read at {line}, activations and data are "
        text += f"{self._owners[_ACTIVATIONS] / total:.1%}. AMP shrinks only those"
        copies = self._owners[_COPIES]
        added = f", and the autocast at {self._block} adds {in_megabytes(copies)} of half weights."
        text += added if copies else "."
        if copies and copies > self._owners[_ACTIVATIONS]:
            text += " So it saves memory only with a larger batch"
            text += "." if self._has_trained else ", or if you cast the model itself."
        for model, (name, place) in self._idle.items():
            size = live_bytes.size_of(self._held_by(model))
            text += (
                f" `{name}` is still alive at {place}, where the next model comes, and is not "
                f"used. With its gradients and optimiser it holds {in_megabytes(size)}: delete it."
            )
        yield Note("memory", text)

    def _see_newcomer(self) -> None:
        self._passes, self._has_trained = {}, False
        for model in (x for x in self._models if x not in self._idle):
            if homes := homes_of(model):
                self._idle[model] = homes[-1]

    def _is_due(self, kind: Any) -> bool:
        if not self.recorder.counts_bytes:
            return False
        self._passes[kind] = self._passes.get(kind, 0) + 1
        return self._passes[kind] <= _MEASURED_PASSES

    def _measure(self, total: int) -> dict[str, int]:
        weights = _tensors_of([*self._models, *(x.module for x in self.names.variables())])
        states = [list(x.state.values()) for x in self.loop.optimizers]
        owners = {
            "weights": live_bytes.size_of(weights),
            "optimiser state": live_bytes.size_of(tensors_in(states)),
        }
        gradients = live_bytes.size_of(x.grad for x in weights if x.grad is not None)
        rest = max(total - sum(owners.values()) - gradients, 0)
        trained = [x for x in weights if x.requires_grad and self._has_trained]
        gradients = max(gradients, live_bytes.size_of(trained))  # which backward is about to make
        return owners | {"gradients": gradients, _ACTIVATIONS: rest}

    def _with_copies(self, owners: dict[str, int], casts: list[Entry]) -> Memory:
        copies = min(sum(x.writes[0].size for x in casts), owners[_ACTIVATIONS])
        self._owners = owners | {_ACTIVATIONS: owners[_ACTIVATIONS] - copies, _COPIES: copies}
        return Memory({name: x for name, x in self._owners.items() if x})

    def _held_by(self, model: nn.Module) -> list[Tensor]:
        held = _tensors_of([model])
        own = set(map(id, held))
        for optimizer in self.loop.optimizers:
            if any(id(x) in own for x in parameters_of(optimizer)):
                held += tensors_in(list(optimizer.state.values()))
        return held + [x.grad for x in model.parameters() if x.grad is not None]


def _tensors_of(models: Iterable[nn.Module]) -> list[Tensor]:
    tensors = (x for model in models for x in (*model.parameters(), *model.buffers()))
    return [x for x in tensors if not nn.parameter.is_lazy(x)]
