"""Examine forward passes on their own: evaluation, a call that raises, and with `fix` a NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from amp_zoo.check.callers import users_line
from amp_zoo.check.events import Rule
from amp_zoo.check.replay.recorder import Forward
from amp_zoo.check.replay.replay import Replay
from amp_zoo.check.replay.tape import Node, Slot
from amp_zoo.check.rules.diagnoser import WRECKING_KINDS, Diagnoser
from amp_zoo.diagnosis.source import Line, causes_of
from amp_zoo.diagnosis.subject import error_text
from amp_zoo.diagnosis.trace import is_dense
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private import copy_all, is_transformed

_MOST_FIRST_LOOKS = 6
_MOST_FAILURES = 3  # that are diagnosed; those that a fix has cured do not count
_MANY_LAYERS, _FEW_BATCHES = 10, 30
_LONGEST_FIRST_LOOK = 64  # calls
_WITHOUT_GRADIENTS = "In a pass without gradients: "


class ForwardPasses(Rule):
    def __init__(self, *context: Any, diagnoser: Diagnoser) -> None:
        super().__init__(*context)
        self._diagnoser = diagnoser
        self._seen: set[Line] = set()
        self._failures = 0
        self._saved_buffers: list[Tensor] = []

    def before_forward(self, forward: Forward) -> None:
        if self._diagnoser.fixes:  # a call that has to be repeated will have spoiled them
            self._saved_buffers = [x.clone() for x in _buffers(forward)]

    def after_forward(self, forward: Forward) -> None:
        node, is_training = forward.node, any(x.requires_grad for x in forward.outputs)
        # A training pass is diagnosed with its loss, unless that is too late or cannot be done.
        checks_training = self._diagnoser.fixes or self.recorder.has_gaps
        if not node.involves_half or (is_training and not checks_training):
            return
        if (
            not is_training
            and self.journal.step < _FEW_BATCHES
            and _has_young_statistics(forward.module)
        ):
            text = "An early evaluation was not examined, as BatchNorm had seen too few batches."
            self.journal.note("young_statistics", text)
        elif not all(map(_is_finite, forward.outputs)):
            lead = "The output is not finite. " if is_training else _WITHOUT_GRADIENTS
            if self._examine_failure(node, lead) and self._diagnoser.has_fixed:
                copy_all(_buffers(forward), self._saved_buffers)
                forward.again = True
        elif not is_training and node.sources and any(x.numel() > 1 for x in forward.outputs):
            self._take_first_look(node)

    def on_read(self, tensor: Tensor, slot: Slot) -> None:
        if not slot.node.involves_half or tensor.requires_grad or _is_finite(tensor):
            return
        if not any(x.grad_enabled and x.modules for x in self._replay(slot.node).nodes):
            self._examine_failure(slot.node, _WITHOUT_GRADIENTS)

    def on_error(self, error: BaseException) -> None:
        raised, node = self.recorder.failure or (None, None)
        if node is None or raised is None or raised not in causes_of(error):
            return
        replay, diagnoser = self._replay(node), self._diagnoser
        has_half_input = any(getattr(x, "dtype", None) in HALF_DTYPES for x in replay.constants)
        if not (node.involves_half or has_half_input or replay.half_weights(trained_only=False)):
            return
        with diagnoser.examining(replay, outputs=node) as examination:
            if examination.as_run().error is None or not examination.works_in_fp32():
                return
            diagnoser.diagnose(examination, node.line)
            if not diagnoser.has_found_fault:  # it is no op that raises, but as `numpy()` does
                diagnoser.has_found_fault = True
                self.journal.find(
                    "dtype_error",
                    node.line,
                    f"In half precision this call raises {error_text(raised)}. In fp32 it works.",
                    "# Call .float() on its half inputs, and keep it out of autocast.",
                )
        if diagnoser.has_found_fault:
            self.journal.explained_error = error

    def _replay(self, node: Node) -> Replay:
        return Replay([node], self.names, self.recorder.device_type)

    def _take_first_look(self, node: Node) -> None:
        """Compare an evaluation with fp32, as a wrong box or token index is finite all the same."""
        if node.line in self._seen or len(self._seen) >= _MOST_FIRST_LOOKS:
            return
        self._seen.add(node.line)
        replay = self._replay(node)
        if len(replay.nodes) > _LONGEST_FIRST_LOOK:
            return
        with self._diagnoser.examining(replay, outputs=node) as examination:
            if examination.as_run().error is None and examination.dtype:
                self._diagnoser.diagnose(examination, users_line(), _WITHOUT_GRADIENTS)
                if self._diagnoser.obstacle is None:
                    text = "Passes without gradients, such as evaluation, agree with fp32."
                    self.journal.checked[type(self).__name__] = text

    def _examine_failure(self, node: Node, lead: str) -> bool:
        """Diagnose a call whose result is not finite. Return whether that was done."""
        if self._failures >= _MOST_FAILURES or self.journal.has_found(*WRECKING_KINDS):
            return False
        with self._diagnoser.examining(self._replay(node), outputs=node) as examination:
            examination.as_run()
            self._diagnoser.diagnose(examination, users_line(), lead)
        if self._diagnoser.has_found_fault:
            self.journal.not_finite_step = self.journal.step
        elif self._diagnoser.obstacle and not self.journal.findings:
            text = f"A result at {users_line()} is not finite: {self._diagnoser.obstacle}"
            self.journal.note("not_finite_output", f"{text.rstrip('.')}.")
        self._failures += not self._diagnoser.has_fixed
        return True


def _has_young_statistics(model: torch.nn.Module) -> bool:
    """Return whether many BatchNorms in a row are far off yet, which multiplies any output."""
    if model.training:
        return False
    counts = [x for name, x in model.named_buffers() if name.endswith("num_batches_tracked")]
    return len(counts) >= _MANY_LAYERS and 0 < int(counts[0]) < _FEW_BATCHES


def _buffers(forward: Forward) -> list[Tensor]:
    """Return the buffers that a forward pass may write, with their statistics."""
    layers = [x for x in forward.module.modules() if x.training and hasattr(x, "running_mean")]
    buffers = (x for layer in layers for x in layer.buffers(recurse=False))
    return [x for x in buffers if not torch.nn.parameter.is_lazy(x)]


def _is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN and no +inf. Masks are filled with -inf on purpose."""
    if not (tensor.is_floating_point() and is_dense(tensor) and tensor.numel()):
        return True
    return tensor.is_meta or is_transformed(tensor) or float(tensor.detach().max()) < math.inf
