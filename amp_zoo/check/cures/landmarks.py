"""Remember at which lines the script does what, so that a cure knows where its edits go."""

import ast
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.check.cures.source import CannotEdit, Source, keyword_of
from amp_zoo.check.rules.advice import Words
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.probe.events import Backward, Forward, Update
from amp_zoo.probe.frames import Line, current_frames, users_frames
from amp_zoo.probe.names import name_of

# By the module whose frames show it. The Hugging Face Trainer runs on Accelerate, so it is first.
_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
    "accelerate.accelerator": "accelerate",
}


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """A line's call of an outermost module that has weights.

    Attributes:
        variable: The name of the variable that holds it, whose code is `expression`.
        homes: As in `Variable`.
        casts: The lines that made its weights half.
    """

    variable: str | None
    expression: str
    homes: Sequence[tuple[str, Line]]
    casts: list[Line]
    in_autocast: bool
    has_half_weights: bool
    has_frozen_weights: bool
    has_trained_weights: bool
    has_graph: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """A line's step of an optimiser.

    Attributes:
        built_at: Where that optimiser was made.
        shares_gradients: Whether it follows another step with no backward pass between.
    """

    words: Words
    has_scaler: bool
    built_at: Line | None
    shares_gradients: bool


class Landmarks(Rule):
    """Each table has its lines in the order in which they first ran.

    Attributes:
        backwards: For each line, what the scaler is called there.
        framework: "accelerate", "fabric", "lightning" or "transformers", if one runs backward.
        driver: What the script calls its Accelerator or its Fabric.
        dtype: The half dtype of its autocast, or else of its weights.
        keeps_dtype: Whether the user has asked for that dtype, so that no cure may change it.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.blocks: list[Line] = []  # outermost, and enabled
        self.model_calls: dict[tuple[Line, Any], ModelCall] = {}
        self.backwards: dict[Line, Words] = {}
        self.steps: dict[Line, Step] = {}
        self.scalers: list[Line] = []
        self.schedulers: list[Line] = []
        self.framework: str | None = None
        self.driver = "accelerator"
        self.dtype: torch.dtype | None = None
        self.keeps_dtype = False
        self._files: dict[str, None] = {}
        self._sources: dict[str, Source] = {}
        self._optimizers: weakref.WeakKeyDictionary[Any, Line] = weakref.WeakKeyDictionary()
        self._scaler: Any = lambda: None  # a weak reference to the latest
        self._calls_at_step = -1

    def source(self, line: Line) -> Source:
        if line.file not in self._sources:
            self._sources[line.file] = Source(line.file)
        return self._sources[line.file]

    def sources(self) -> Iterator[Source]:
        """Yield the files that have taken part in the loop, or have set it up."""
        for file in self._files:
            with contextlib.suppress(CannotEdit):
                yield self.source(Line(file, 0))

    def calls(self, pattern: str) -> list[tuple[Source, ast.Call]]:
        return [(source, x) for source in self.sources() for x in source.calls(pattern)]

    def device(self, source: Source) -> str:
        """Return the code for the device of a new autocast block, as the file's others have it."""
        assigned = (x for x in source.tree.body if isinstance(x, ast.Assign))
        names = {source.text(y) for x in assigned for y in x.targets}
        for call in source.calls("autocast"):
            device = call.args[0] if call.args else keyword_of(call, "device_type")
            if device and source.text(device).removesuffix(".type") in names:
                return source.text(device)
        return '"cuda"'

    def on_autocast(self, line: Line) -> None:
        if self.recorder.autocast and line not in self.blocks:
            self.blocks.append(line)
            self.dtype = self.recorder.autocast
            self._see_files()

    def on_cast(self, module: nn.Module, line: Line) -> None:
        self.examiner.casts[module] = line
        if line.file not in self._files:
            self._see_files()

    def after_forward(self, forward: Forward) -> None:
        key = forward.call.line, forward.signature
        if forward.has_weights and key not in self.model_calls:
            variable = self.names.variable_of(forward.call.name)
            model = variable.module if variable else forward.module
            self.model_calls[key] = ModelCall(
                variable.name if variable else None,
                variable.expression if variable else "model",
                variable.homes if variable else (),
                list(dict.fromkeys(filter(None, map(self.examiner.casts.get, model.modules())))),
                forward.call.in_autocast,
                forward.has_half_weights,
                not all(x.requires_grad for x in model.parameters()),
                any(x.requires_grad for x in model.parameters()),
                forward.has_graph,
            )
            if self.dtype is None and forward.has_half_weights:
                dtypes = (x.dtype for x in forward.module.parameters())
                self.dtype = next((x for x in dtypes if x in HALF_DTYPES), None)
            self._see_files()

    def before_backward(self, backward: Backward) -> None:
        if backward.line not in self.backwards:
            self.backwards[backward.line] = Words(self._scaler())
            self._see_framework()
            self._see_files()

    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None:
        self._scaler = weakref.ref(scaler)
        self.scalers += [line] * (line not in self.scalers)
        self._see_files()

    def on_optimizer_built(self, optimizer: Optimizer, line: Line) -> None:
        self._optimizers[optimizer] = line

    def before_update(self, update: Update) -> None:
        if update.line not in self.steps:
            self.steps[update.line] = Step(
                Words(update.scaler or self._scaler(), update.optimizer),
                update.scaler is not None,
                self._optimizers.get(update.optimizer),
                self._calls_at_step == self.loop.gradient_calls,
            )

    def after_step(self, update: Update) -> None:
        self.before_update(update)  # which a skipped step has not reached
        self._calls_at_step = self.loop.gradient_calls

    def on_scheduler_step(self, scheduler: Any, line: Line) -> None:
        if self.steps and line not in self.schedulers:  # it also steps once as it is built
            self.schedulers.append(line)

    def _see_files(self) -> None:
        self._files |= dict.fromkeys(x.f_code.co_filename for x in users_frames())

    def _see_framework(self) -> None:
        for module, framework in _FRAMEWORKS.items():
            if own := [
                x for x in current_frames() if str(x.f_globals.get("__name__")).startswith(module)
            ]:
                self.framework = framework
                if framework in ("accelerate", "fabric"):
                    self.driver = name_of(own[-1].f_locals.get("self"), self.driver)
                return
