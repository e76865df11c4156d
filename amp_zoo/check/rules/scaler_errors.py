"""Explain the errors that a GradScaler raises: each is a fault in the order of the loop."""

from typing import Any

from amp_zoo.check.record import Explained, Results
from amp_zoo.check.rules.advice import Words, accumulation_cure
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.check.rules.scaling import Scaling
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.errors import first_line
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.events import Backward, ScalerError, Update, parameters_of
from amp_zoo.probe.frames import Line, users_line

_Explanation = tuple[Line, str, str, str]  # line, kind, detail and cure
_RAISES = "the scaler raises"


class ScalerErrors(Rule):
    kinds = Scaling.kinds | {
        "missing_scaler_update": Kind("`update()` is never called", _RAISES),
        "unscaled_twice": Kind("`unscale_` is called again, or after the step", _RAISES),
        "step_without_gradients": Kind("An optimiser with no gradients is stepped", _RAISES),
        "closure_with_scaler": Kind("The scaler's step is given a closure", _RAISES),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._backward_line: Line | None = None
        self._passes_at_call = 0  # the backward passes by the latest unscale or step
        self._last_step: Update | None = None  # since the scaler's last update

    def before_backward(self, backward: Backward) -> None:
        self._backward_line = backward.line

    def before_unscale(self, *_: Any) -> None:
        self._passes_at_call = self.loop.gradient_calls

    def after_step(self, update: Update) -> None:
        self._last_step = update if self.loop.uses_scaler else None
        self._passes_at_call = self.loop.gradient_calls

    def on_scaler_update(self, *_: Any) -> None:
        self._last_step = None

    def on_scaler_error(self, failure: ScalerError) -> Results:
        if explanation := self._explain(failure):
            line, kind, detail, cure = explanation
            if not self.record.has_found(kind):
                detail += f' It raises "{first_line(failure.error)}".'
                yield Finding.at(line, kind, detail, cure)
            yield Explained(failure.error)

    def _explain(self, failure: ScalerError) -> _Explanation | None:
        line, step, optimizer = users_line(), self._last_step, failure.optimizer
        words = Words(failure.scaler, optimizer or (step.optimizer if step else None))
        step_and_update = f"{words.step}\n{words.update}"
        if failure.has_closure:
            detail = "A GradScaler cannot run an optimiser's closure."
            return line, "closure_with_scaler", detail, f"closure()\n{step_and_update}"
        if not watching.has_scaled(failure.scaler) and self._backward_line:
            detail = f"The scaler is used at {line}, but no loss was ever scaled."
            cure = words.scaled_backward(self._backward_line)
            return self._backward_line, "unscaled_backward", detail, cure
        has_new_gradients = self.loop.gradient_calls > self._passes_at_call
        is_repeat = failure.stage == "stepped" or (failure.stage, failure.method) == (
            "unscaled",
            "unscale_",
        )
        if is_repeat and step and has_new_gradients:
            detail = "The scaler is not updated after this step, so it cannot begin the next."
            return step.line, "missing_scaler_update", detail, step_and_update
        if is_repeat and has_new_gradients:
            detail = "The gradients are unscaled for each micro-batch, not once for the step."
            return line, "unscale_inside_accumulation", detail, accumulation_cure(words)
        if is_repeat and failure.method == "step":
            detail = "The scaler steps this optimiser a second time on the same gradients."
            return line, "optimizer_stepped_twice", detail, step_and_update
        if is_repeat:
            detail = "These gradients have been unscaled already, by unscale_ or by the step."
            return line, "unscaled_twice", detail, f"{words.unscale}  # once\n{step_and_update}"
        if watching.has_checked_gradients(failure.scaler, optimizer):
            return None
        if optimizer is None and step:
            detail = "The optimiser steps without the scaler, which has nothing to update by."
            return step.line, "optimizer_step_bypasses_scaler", detail, step_and_update
        if optimizer is None:
            detail = "The scaler is updated although it has taken no step since its last update."
            return line, "update_inside_accumulation", detail, accumulation_cure(words)
        if all(x.grad is None for x in parameters_of(optimizer)):
            detail = "None of this optimiser's parameters has a gradient for the scaler to check."
            cure = f"# Call {words.step} only after a backward pass that reaches its parameters."
            return line, "step_without_gradients", detail, cure
        return None
