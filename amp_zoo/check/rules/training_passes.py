"""Examine the training passes: the first of each kind, and later ones that go wrong."""

import collections
import math
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.callers import users_line
from amp_zoo.check.events import Backward, Rule, Update, parameters_of, total_norm
from amp_zoo.check.replay.examination import Examination, has_finite_gradients
from amp_zoo.check.replay.replay import Replay
from amp_zoo.check.replay.tape import Role, Slot
from amp_zoo.check.rules.diagnoser import WRECKING_KINDS, Diagnoser
from amp_zoo.check.rules.gradient_range import GradientRange
from amp_zoo.check.rules.half_flops import HalfFlops
from amp_zoo.check.rules.penalty import scaled_gradients
from amp_zoo.diagnosis.source import causes_of
from amp_zoo.diagnosis.subject import Outcome, error_text
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.torch_private import watching

_MOST_KINDS = 6  # of passes: a GAN has two, and a lazy penalty makes a third
_MOST_TRIES = 8
_STEPS_TO_SECOND_LOOK = 16
_MOST_FAILURES = 6  # that are diagnosed; those that a fix has cured do not count
_PASSES_KEPT = 8
_SKIPS_TO_DIAGNOSE = (4, 16, 32)  # in a row
_FALL_TO_DIAGNOSE = 16  # of the scale, where steps are skipped only now and then


class TrainingPasses(Rule):
    def __init__(
        self, *context: Any, diagnoser: Diagnoser, flops: HalfFlops, ranges: GradientRange
    ) -> None:
        super().__init__(*context)
        self._diagnoser, self._flops, self._ranges = diagnoser, flops, ranges
        self._tries: collections.Counter[Any] = collections.Counter()  # by kind of pass
        self._examined: set[Any] = set()
        self._second_looks: dict[Any, int] = {}  # the step at which to confirm a doubtful fault
        self._passes: list[Backward] = []  # the latest of this step
        self._has_stepped = False
        self._failures, self._failed_step = 0, -2
        self._skips: collections.Counter[int] = collections.Counter()  # in a row, by optimiser
        self._settled_scale = 0.0
        self._dropped_steps = 0

    def after_backward(self, backward: Backward) -> None:
        earlier = [] if self._has_stepped else self._passes[-_PASSES_KEPT + 1 :]
        self._passes, self._has_stepped = [*earlier, backward], False
        kind = _kind_of(backward)
        self.journal.add_loss(backward.value if backward.is_finite else math.nan)
        if not backward.is_finite:
            self._examine_failure(backward, "The loss is not finite. ")
        elif kind not in self._examined:
            is_due = self.journal.step >= self._second_looks.get(kind, 0)
            if is_due and self._tries[kind] < _MOST_TRIES and len(self._examined) < _MOST_KINDS:
                self._tries[kind] += 1
                self._examine(backward)
        elif self._ranges.is_due(backward):
            with self._diagnoser.examining(self._replay(backward), backward.roots) as examination:
                examination.as_run(backward.scale)
                self._ranges.check_underflow(examination, backward)

    def on_read(self, tensor: Tensor, slot: Slot) -> None:
        """A script that looks at its loss may exit, or take the next batch, without backward."""
        if tensor.requires_grad and slot.node.role is not Role.SCALE and not tensor.isfinite():
            self.journal.not_finite_step = self.journal.step
            self._examine_failure(_as_backward(tensor, slot), "The loss is not finite. ")

    def before_update(self, update: Update) -> None:
        if update.scaler or update.has_finite_gradients:
            return
        if not self.journal.uses_scaler:  # else it is a routine overflow, which the scaler missed
            self._examine_gradients(1.0, "The gradients are not finite. ")
        if self._diagnoser.fixes:  # no scaler is there to skip this step
            for parameter in parameters_of(update.optimizer):
                parameter.grad = None
            self._dropped_steps += 1
            text = f"Steps dropped by the fix for their NaN gradients: {self._dropped_steps}."
            self.journal.note("dropped_steps", text)

    def after_step(self, update: Update) -> None:
        key = id(update.optimizer)
        self._skips[key] = self._skips[key] + 1 if update.is_skipped else 0
        if not update.is_skipped:
            self._settled_scale = max(self._settled_scale, min(update.scale, 65536.0))
        elif self._is_collapsing(self._skips[key], update.scale):
            self._settled_scale = min(self._settled_scale, update.scale)
            self._examine_gradients(update.scale, f"The loss scale has sunk to {update.scale:g}. ")
            if self._diagnoser.has_fixed and update.scaler:
                watching.restart_loss_scale(update.scaler, max(update.scale, 1024.0))
        self._has_stepped = True

    def _is_collapsing(self, skips: int, scale: float) -> bool:
        # At the start the scale comes down by skipping steps, and the first pass was diagnosed.
        is_first_search = not self._settled_scale and skips < _SKIPS_TO_DIAGNOSE[1]
        has_sunk = scale * _FALL_TO_DIAGNOSE <= self._settled_scale
        return not is_first_search and (skips in _SKIPS_TO_DIAGNOSE or has_sunk)

    def on_error(self, error: BaseException) -> None:
        failed, backward = self.journal.failed_backward or (None, None)
        if backward and failed in causes_of(error):
            self._examine(backward, "backward() raises. ", raised=failed)
            if self._diagnoser.has_found_fault:
                self.journal.explained_error = error
            return
        # The script may have seen a NaN in a way that we did not, as through NumPy.
        live = [(x, slot) for x, slot in self.recorder.tape.slots.items() if x.requires_grad]
        live = [x for x in live if x[0].numel() == 1 and x[1].node.role is not Role.SCALE]
        if live:
            self.on_read(*max(live, key=lambda x: x[1].node.order))

    def _examine_gradients(self, scale: float, lead: str) -> None:
        """Find the pass of this step whose gradients are not finite, and diagnose it."""
        self._diagnoser.has_fixed = False
        if self._failed_step == self.journal.step or not self._may_examine_failure():
            return
        for backward in reversed(self._passes):
            is_culprit = len(self._passes) == 1
            if not is_culprit:
                with self._diagnoser.examining(self._replay(backward), backward.roots) as passes:
                    is_culprit = not has_finite_gradients(passes.as_run(max(scale, 2.0**-14)))
            if is_culprit:
                self._examine_failure(backward, lead, is_repeat_skipped=False)
                return

    def _may_examine_failure(self) -> bool:
        return self._failures < _MOST_FAILURES and not self.journal.has_found(*WRECKING_KINDS)

    def _examine_failure(
        self, backward: Backward, lead: str, is_repeat_skipped: bool = True
    ) -> None:
        step, replay = self.journal.step, self._replay(backward)
        if not backward.is_finite and scaled_gradients(replay.nodes) and backward.scale > 1:
            return  # a penalty's scaled gradients overflow until the scale has come down
        # The failures of a streak have one cause, unless the last one was mended or not understood.
        is_streak = self._failed_step >= step - 1 and self._diagnoser.obstacle is None
        is_repeat = is_streak and not self._diagnoser.has_fixed and is_repeat_skipped
        if self._failed_step == step or is_repeat or not self._may_examine_failure():
            self._failed_step = step
            return
        self._failed_step = step
        if self.journal.had_diverged and not self.journal.findings:
            self._failures = _MOST_FAILURES  # whatever overflows from now on is an effect
            text = (
                f"Step {step}: {lead}But the loss had grown to {self.journal.losses[-2]:.3g}, "
                "so training diverged first. Try a lower learning rate."
            )
            self.journal.note("unexplained", text)
            return
        self._examine(backward, lead)
        self._failures += not self._diagnoser.has_fixed
        if not self._diagnoser.has_found_fault and (obstacle := self._diagnoser.obstacle):
            text = f"Step {step}: {lead}No cause was found, as {obstacle.rstrip('.')}."
            self.journal.note("unexplained", text)
            self.journal.is_undiagnosed |= not self._diagnoser.fails_in_fp32

    def _replay(self, backward: Backward) -> Replay:
        nodes = [slot.node for slot, _ in backward.roots]
        return Replay(nodes, self.names, self.recorder.device_type)

    def _examine(self, backward: Backward, lead: str = "", raised: Exception | None = None) -> None:
        """Replay a pass, measure it, and diagnose it."""
        diagnoser, replay, kind = self._diagnoser, self._replay(backward), _kind_of(backward)
        is_same_rules = replay.device_type != "cpu" or emulation.is_on
        if replay.unseen_nodes:
            self.recorder.open_up(replay.unseen_nodes)
            diagnoser.obstacle = "a part of it was not recorded, as in compiled code"
            diagnoser.has_found_fault = diagnoser.has_fixed = diagnoser.fails_in_fp32 = False
        else:
            with diagnoser.examining(replay, backward.roots) as examination:
                examination.backward_autocast = backward.autocast
                outcome = examination.as_run(max(backward.scale, 2.0**-14))
                if obstacle := _difference(outcome, backward, raised, is_same_rules):
                    diagnoser.obstacle = obstacle
                else:
                    self._measure(examination, outcome, backward, lead)
                    if diagnoser.wants_second_look:
                        self._second_looks[kind] = self.journal.step + _STEPS_TO_SECOND_LOOK
                    else:
                        self._examined.add(kind)
        if diagnoser.obstacle and not lead:
            text = f"The model was not diagnosed at {backward.line}: {diagnoser.obstacle}"
            self.journal.note(f"pass at {backward.line}", f"{text.rstrip('.')}.")
        elif not lead:
            self.journal.notes.pop(f"pass at {backward.line}", None)

    def _measure(
        self, examination: Examination, outcome: Outcome, backward: Backward, lead: str
    ) -> None:
        is_second = _kind_of(backward) in self._second_looks
        is_first = _kind_of(backward) not in self._examined and not is_second
        if is_first and outcome.error is None:
            self._flops.add(examination, outcome, backward)
        self._learn_lines(examination.replay, outcome)
        if not any(call.makes_half for call in outcome.trace.calls) and outcome.error is None:
            if lead:
                self._diagnoser.obstacle = "nothing in it runs in half, so that is not the cause"
                self._diagnoser.fails_in_fp32 = True
            return
        if backward.autocast and self._ranges.check_backward_autocast(examination, backward):
            examination.backward_autocast = None  # that fault is known, and would hide others
        has_half_weights = bool(examination.replay.half_weights(trained_only=True))
        # The harm of half weights to a working step shows in the update.
        if (lead or not has_half_weights) and not self.journal.has_found(*WRECKING_KINDS):
            report = self._diagnoser.diagnose(examination, backward.line, lead, is_second)
            if report and report.healthy:
                self.journal.checked[type(self).__name__] = (
                    "The model: on its first batch the loss, the outputs and the gradients agree "
                    f"with fp32's (the gradient to {report.gradient_error or 0:.2%})."
                )
        if is_first and backward.is_finite and not self._diagnoser.has_found_fault:
            self._ranges.check_underflow(examination, backward)

    def _learn_lines(self, replay: Replay, outcome: Outcome) -> None:
        modules = dict(replay.root.named_modules())
        for call in outcome.trace.calls:
            line = call.caller or call.line
            if call.module in modules and line and not (call.in_backward or line.is_in_library):
                self.names.lines.setdefault(modules[call.module], line)


def _kind_of(backward: Backward) -> Any:
    """Return what tells a script's different passes apart, such as a generator's and a critic's."""
    nodes = [slot.node for slot, _ in backward.roots]
    modules = {id(x) for node in nodes for x in node.sources if isinstance(x, nn.Module)}
    return backward.line, frozenset(modules), any(x.involves_half for x in nodes)


def _as_backward(loss: Tensor, slot: Slot) -> Backward:
    roots = [(slot, torch.ones_like(loss))]
    line = users_line() if users_line().number else slot.node.line
    return Backward(line, roots, math.nan, False, {0}, 1.0, None, None)


def _difference(
    outcome: Outcome, backward: Backward, raised: Exception | None, is_same_rules: bool
) -> str | None:
    """Say how a replay differs from the pass that the script made, if it does."""
    if outcome.error is not None or raised is not None:
        if outcome.error is None:
            return "its replay does not raise"
        return None if raised else f"its replay raises {error_text(outcome.error)}"
    loss = outcome.losses["loss"]
    if math.isfinite(loss) != backward.is_finite:
        is_gpus_fault = backward.is_finite and not is_same_rules
        return None if is_gpus_fault else f"its replay gives a loss of {loss:.4g}"
    is_comparable = backward.scalings in ({0}, {1}) and math.isfinite(backward.value)
    if is_comparable and not math.isclose(loss, backward.value, rel_tol=0.1, abs_tol=1e-3):
        return f"its replay gives a loss of {loss:.4g}, not {backward.value:.4g}"
    # As where a hook on a tensor, which is not replayed, cleans the gradient.
    real = [x.grad for x in backward.leaves or () if x.grad is not None]
    has_nan = is_same_rules and outcome.gradients and not has_finite_gradients(outcome)
    if has_nan and real and math.isfinite(total_norm(real)):
        return "its replay has NaN gradients, which the script's own pass has not"
    return None
