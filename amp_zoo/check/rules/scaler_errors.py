"""Explain the errors that a GradScaler raises: each is a fault in the order of the loop."""

from typing import Any

from torch.amp import GradScaler

from amp_zoo.check.callers import users_line
from amp_zoo.check.events import Backward, Rule, Update
from amp_zoo.check.rules.cures import Words
from amp_zoo.check.rules.scaling import accumulation_cure
from amp_zoo.diagnosis.source import Line
from amp_zoo.errors import first_line

_Explanation = tuple[str, Line, str, str]  # kind, line, detail and cure


class ScalerErrors(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._backward_line: Line | None = None
        self._passes_at_call = 0  # the backward passes by the latest unscale or step
        self._last_step: Update | None = None  # since the scaler's last update

    def before_backward(self, backward: Backward) -> None:
        self._backward_line = backward.line

    def before_unscale(self, *_: Any) -> None:
        self._passes_at_call = self.journal.gradient_calls

    def after_step(self, update: Update) -> None:
        self._last_step, self._passes_at_call = update, self.journal.gradient_calls

    def on_scaler_update(self, *_: Any) -> None:
        self._last_step = None

    def on_scaler_error(self, error: Exception, scaler: GradScaler, optimizer: Any) -> None:
        stepped = self._last_step.optimizer if self._last_step else None
        words = Words(scaler, optimizer or stepped)
        if explanation := self._explain(str(error), words):
            kind, line, detail, cure = explanation
            if not self.journal.has_found(kind):
                self.journal.find(kind, line, f'{detail} It raises "{first_line(error)}".', cure)
            self.journal.explained_error = error

    def _explain(self, message: str, words: Words) -> _Explanation | None:
        line, step = users_line(), self._last_step
        has_new_gradients = self.journal.gradient_calls > self._passes_at_call
        is_repeat = "already been called" in message or "being called after step()" in message
        step_and_update = f"{words.step}\n{words.update}"
        if is_repeat and step and has_new_gradients:
            detail = "The scaler is not updated after this step, so it cannot begin the next."
            return "missing_scaler_update", step.line, detail, step_and_update
        if is_repeat and has_new_gradients:
            detail = "The gradients are unscaled for each micro-batch, not once for the step."
            return "unscale_inside_accumulation", line, detail, accumulation_cure(words)
        if "step() has already" in message:
            detail = "The scaler steps this optimiser a second time on the same gradients."
            return "optimizer_stepped_twice", line, detail, step_and_update
        if is_repeat:
            detail = "These gradients have been unscaled already, by unscale_ or by the step."
            return "unscaled_twice", line, detail, f"{words.unscale}  # once\n{step_and_update}"
        if "_scale is None" in message and self._backward_line:
            detail = f"The scaler is used at {line}, but no loss was ever scaled."
            cure = words.scaled_backward(self._backward_line)
            return "unscaled_backward", self._backward_line, detail, cure
        if "prior to update" in message and step:
            detail = "The optimiser steps without the scaler, which has nothing to update by."
            return "optimizer_step_bypasses_scaler", step.line, detail, step_and_update
        if "prior to update" in message:
            detail = "The scaler is updated although it has taken no step since its last update."
            return "update_inside_accumulation", line, detail, accumulation_cure(words)
        if "No inf checks were recorded for this optimizer" in message:
            detail = "None of this optimiser's parameters has a gradient for the scaler to check."
            cure = f"# Call {words.step} only after a backward pass that reaches its parameters."
            return "step_without_gradients", line, detail, cure
        if "Closure use" in message:
            detail = "A GradScaler cannot run an optimiser's closure."
            return "closure_with_scaler", line, detail, f"closure()\n{step_and_update}"
        return None
