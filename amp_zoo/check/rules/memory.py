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
from amp_zoo.probe.frames import Line
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.names import homes_of
from amp_zoo.probe.recording import Recording

_ACTIVATIONS, _COPIES = "activations and data", "half copies of weights"
_MEASURED_PASSES = 3  # of each kind; the optimiser's state is there from the second


class MemoryOwners(Rule):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._passes: dict[Any, int] = {}
        self._owners: dict[str, int] = {}
        self._has_trained = False  # since the newest model came
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The models that have not run since another came, with their names and the line of that.
        self._idle: weakref.WeakKeyDictionary[nn.Module, tuple[str, Line]]
        self._idle = weakref.WeakKeyDictionary()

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
            yield self._measure(live_bytes.peak, forward.recording and forward.recording())

    def before_backward(self, backward: Backward) -> Results:
        """The end of the forward pass is when most activations are alive."""
        self._has_trained = True
        if backward.recording and self._is_due(backward.kind):
            yield self._measure(live_bytes.now, backward.recording())

    def after_update(self, update: Update) -> None:
        if self.recorder.counts_bytes and max(self._passes.values(), default=0) < _MEASURED_PASSES:
            live_bytes.add(tensors_in(list(update.optimizer.state.values())))

    def on_memory_read(self, line: Line) -> Results:
        if not (total := sum(self._owners.values())):
            return
        text = f"Of the memory that is read at {line}, activations and data are "
        text += f"{self._owners[_ACTIVATIONS] / total:.0%}. AMP shrinks only those"
        copies = self._owners.get(_COPIES)
        text += f", and adds {in_megabytes(copies)} of half weights." if copies else "."
        if copies and copies > self._owners[_ACTIVATIONS]:
            text += " So it saves memory only with a larger batch."
        for model, (name, place) in self._idle.items():
            size = live_bytes.size_of(self._held_by(model))
            text += (
                f" `{name}` is still alive at {place}, where the next model comes, and is no longer "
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

    def _measure(self, total: int, recording: Recording | None) -> Memory:
        weights = _tensors_of([*self._models, *(x.module for x in self.names.variables())])
        states = [list(x.state.values()) for x in self.loop.optimizers]
        owners = {
            "weights": live_bytes.size_of(weights),
            "optimiser state": live_bytes.size_of(tensors_in(states)),
        }
        gradients = live_bytes.size_of(x.grad for x in weights if x.grad is not None)
        casts = recording.weight_casts() if recording else []
        rest = max(total - sum(owners.values()) - gradients, 0)
        copies = min(sum(x.writes[0].size for x in casts), rest)
        trained = [x for x in weights if x.requires_grad and self._has_trained]
        owners["gradients"] = max(gradients, live_bytes.size_of(trained))  # which backward makes
        self._owners = owners | {_COPIES: copies, _ACTIVATIONS: rest - copies}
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
