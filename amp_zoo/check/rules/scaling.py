"""Follow each gradient from `backward()` to the update: scaled once, and unscaled once."""

import dataclasses
import math
import re
import weakref
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.check.record import Results, Withdrawn
from amp_zoo.check.rules.advice import Words, accumulation_cure, statement, times
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.precision.torch_private import watching
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.probe.events import Backward, Update, norm_of, parameters_of, total_norm
from amp_zoo.probe.frames import UNKNOWN, Line, users_line
from amp_zoo.probe.ops import op_tensors

_CLIPS = re.compile(r"clamp|clip")
_MEASURES = re.compile(r"norm|pow|square|dot|abs")
_SHRINKS = re.compile(r"mul|div")
_UPDATES = re.compile(r"(_foreach_)?(add|sub)_")
_HARMFUL = 4  # the factor by which a gradient must be off
_HARMFUL_IF_SCALE_WAS_READ = 1000  # the script may have multiplied its threshold by the scale
_LARGEST_COUNT = 4096
_MOST_PASSES = 16
_MIXES_SCALES = "the scaler raises, or their scales differ"
_FAR_OFF = "its gradients are 4 times off or more"


@dataclasses.dataclass
class _Gradient:
    """What went into one parameter's `.grad` since it was cleared or used."""

    parameter: Tensor
    passes: list[Backward]
    norm: Tensor | None = None  # right after the last of them
    unscaled_at: Line | None = None


class Scaling(Rule):
    kinds = {
        "clip_before_unscale": Kind(
            "Scaled gradients are clipped, by torch or by hand", "they shrink 4-fold or more"
        ),
        "unscale_inside_accumulation": Kind(
            "`unscale_` comes between micro-batches", _MIXES_SCALES
        ),
        "update_inside_accumulation": Kind("`update` comes between micro-batches", _MIXES_SCALES),
        "optimizer_step_bypasses_scaler": Kind(
            "The weights are updated without the scaler",
            "the gradients are still scaled, or not finite",
        ),
        "optimizer_stepped_twice": Kind(
            "`optimizer.step()` stands beside `scaler.step`", "both use the same gradients"
        ),
        "unscaled_backward": Kind("A loss or a term is never scaled", _FAR_OFF),
        "loss_scaled_twice": Kind("A loss is scaled twice", _FAR_OFF),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gradients: dict[int, _Gradient] = {}  # by parameter; only in measured steps
        self._scaler: GradScaler | None = None  # the latest that unscaled or was built
        self._update_line = UNKNOWN
        self._clip_line: Line | None = None  # since the last backward pass
        self._has_measured = self._has_read_scale = self._has_unscaled = False
        self._gradient_memory: set[int | None] = set()  # of the last pass, in a measured step
        self._weight_memory: set[int | None] = set()
        self._scale = 1.0  # of that pass
        # Each optimiser's last step: its line, its scaler, and the number of passes by then.
        self._last_steps: weakref.WeakKeyDictionary[Optimizer, tuple[Line, Any, int]]
        self._last_steps = weakref.WeakKeyDictionary()

    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None:
        self._scaler = scaler if scaler.is_enabled() else self._scaler

    def on_scale_read(self) -> None:
        self._has_read_scale = True

    def on_scaler_update(self, scaler: GradScaler, line: Line) -> None:
        self._update_line = line

    def before_backward(self, backward: Backward) -> Results:
        if backward.leaves is None:
            self._gradients = {}
            return
        for leaf in backward.leaves:
            gradient = self._gradients.get(id(leaf))
            if gradient is None or leaf.grad is None or total_norm([leaf.grad]) == 0:
                gradient = self._gradients[id(leaf)] = _Gradient(leaf, [])
            elif gradient.unscaled_at and backward.scale != 1:
                yield from self._find_early_unscale(gradient.unscaled_at, backward)
            gradient.passes = [*gradient.passes[-_MOST_PASSES:], backward]

    def after_backward(self, backward: Backward) -> None:
        self._clip_line, self._has_measured, self._has_read_scale = None, False, False
        self._gradient_memory, self._weight_memory = set(), set()
        if not self.loop.uses_scaler:
            return
        for leaf in backward.leaves or ():
            if leaf.grad is not None:
                self._gradients[id(leaf)].norm = norm_of(leaf.grad)
                self._gradient_memory.add(_memory_of(leaf.grad))
                self._weight_memory.add(_memory_of(leaf))
        self._gradient_memory.discard(None)
        self._weight_memory.discard(None)
        self._scale = backward.scale

    def before_op(self, op: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """Notice what the script itself does to scaled gradients: it clips, or it updates."""
        if not (self._gradient_memory and args) or self.recorder.in_optimizer:
            return None
        memory, name = _memory_of(next(iter(op_tensors(args[:1])), None)), facts.name
        if memory in self._gradient_memory:
            # Clipping, by torch or by hand, is a clamp, or a norm and then a multiplication.
            self._has_measured |= bool(_MEASURES.search(name))
            if _CLIPS.search(name) or (self._has_measured and _SHRINKS.search(name)):
                self._clip_line = users_line()
        elif memory in self._weight_memory and _UPDATES.fullmatch(name):
            return lambda _: self._check_update_by_hand()
        return None

    def _check_update_by_hand(self) -> Results:
        loop = self.loop
        has_no_optimizer = loop.may_update_by_hand and loop.backward_passes > 1
        is_scaled = self._scale >= _HARMFUL and not (self._has_read_scale or self._has_unscaled)
        if has_no_optimizer and is_scaled and not self._has_measured:
            words = Words(self._scaler)
            yield Finding.at(
                users_line(),
                "optimizer_step_bypasses_scaler",
                "The weights are updated by hand, from gradients that are still scaled, and so "
                f"{times(self._scale)} too large.",
                f"optimizer = torch.optim.SGD(...)  # once\n{words.step}\n{words.update}",
            )

    def before_unscale(self, scaler: GradScaler, optimizer: Optimizer, line: Line) -> Results:
        self._scaler, self._has_unscaled = scaler, True
        if self._gradients_of(optimizer):
            yield self.covered(
                "The loop: each backward pass is scaled once, and the gradients are unscaled once, "
                "before clipping and before each optimiser's step."
            )
        gradients, scale = self._gradients_of(optimizer), watching.loss_scale_of(scaler)
        for backward in _passes_in(gradients):
            yield from self._check_scaled(backward, scale, scaler, optimizer)
        if self._clip_line and (shrinkage := _shrinkage(gradients)):
            yield from self._check_clipping(self._clip_line, shrinkage, gradients, scale, optimizer)
        for gradient in gradients:
            gradient.unscaled_at, gradient.norm = line, None

    def _gradients_of(self, optimizer: Optimizer) -> list[_Gradient]:
        if not self._gradients:
            return []
        parameters = (x for x in parameters_of(optimizer) if id(x) in self._gradients)
        return [self._gradients[id(x)] for x in parameters if x.grad is not None]

    def _check_scaled(
        self, backward: Backward, scale: float, scaler: GradScaler, optimizer: Optimizer
    ) -> Results:
        if 0 in backward.scalings and scale >= _HARMFUL:
            if scale not in backward.factors:  # as in `loss * scaler.get_scale()`
                what = "A term of this loss" if 1 in backward.scalings else "This loss"
                yield Finding.at(
                    backward.line,
                    "unscaled_backward",
                    f"{what} was not scaled, but its gradients are divided by the scale with the "
                    f"others. So they reach the optimiser {times(scale)} too small.",
                    Words(scaler, optimizer).scaled_backward(backward.line),
                )
        elif max(backward.scalings) > 1 and scale >= _HARMFUL:
            yield Finding.at(
                backward.line,
                "loss_scaled_twice",
                "This loss went through the scaler twice, and its gradients are unscaled once. "
                f"So they overflow, or reach the optimiser {times(scale)} too large.",
                "# Scale it once. A framework's own backward() does that for you.\n"
                + Words(scaler, optimizer).scaled_backward(UNKNOWN),
            )
        elif backward.scalings == {1} and backward.scale != scale:
            if self.record.has_found("unscale_inside_accumulation"):
                return
            yield Finding.at(
                self._update_line if self._update_line != UNKNOWN else backward.line,
                "update_inside_accumulation",
                f"The backward pass at {backward.line} was scaled by {backward.scale:g}, but its "
                f"gradients are divided by {scale:g}: the scale changed while they were being "
                "accumulated.",
                accumulation_cure(Words(scaler, optimizer)),
            )

    def _find_early_unscale(self, line: Line, backward: Backward) -> Results:
        yield Finding.at(
            line,
            "unscale_inside_accumulation",
            "The gradients are unscaled here, and then the backward pass at "
            f"{backward.line} adds scaled ones to them. So the earlier micro-batches count "
            f"{times(backward.scale)} less than the last.",
            accumulation_cure(Words(self._scaler)),
        )

    def _check_clipping(
        self,
        line: Line,
        shrinkage: float,
        gradients: list[_Gradient],
        scale: float,
        optimizer: Optimizer,
    ) -> Results:
        if shrinkage < _LARGEST_COUNT and math.isclose(shrinkage, round(shrinkage), abs_tol=1e-3):
            return  # a mean over micro-batches or ranks
        if shrinkage < (_HARMFUL_IF_SCALE_WAS_READ if self._has_read_scale else _HARMFUL):
            if shrinkage > 1.001 and not self._has_read_scale:
                text = f"The gradients are clipped at {line} while scaled, so far only slightly."
                yield Note("clip_before_unscale", text)
            return
        words, size = Words(self._scaler, optimizer), _norm_now(gradients) / scale
        has_eps = "eps" in optimizer.defaults
        yield Finding.at(
            line,
            "clip_before_unscale",
            f"The gradients are clipped while they still carry the loss scale of {scale:g}. Their "
            f"true norm is {size * shrinkage:.3g}, and the optimiser gets {size:.3g}, which is "
            f"{times(shrinkage)} smaller."
            + f" {type(optimizer).__name__} makes up for that only until they near its eps."
            * has_eps,
            f"{words.unscale}\n{statement(line, '...  # then clip')}\n{words.step}",
        )

    def before_update(self, update: Update) -> Results:
        if not self.loop.uses_scaler:
            return
        line, scaler, passes = self._last_steps.get(update.optimizer, (UNKNOWN, None, -1))
        if passes == self.loop.gradient_calls and (scaler or update.scaler):
            yield from self._check_second_step(Update(update.optimizer, line, scaler), update)
        elif update.scaler is None:
            yield from self._check_direct_step(update)

    def after_step(self, update: Update) -> None:
        self._last_steps[update.optimizer] = update.line, update.scaler, self.loop.gradient_calls
        for parameter in parameters_of(update.optimizer) if self._gradients else ():
            self._gradients.pop(id(parameter), None)

    def _check_second_step(self, first: Update, second: Update) -> Results:
        gradients = (x.grad for x in parameters_of(second.optimizer) if x.grad is not None)
        if total_norm(gradients) == 0:
            return
        direct = first if first.scaler is None else second
        words = Words(first.scaler or second.scaler, second.optimizer)
        yield Withdrawn("optimizer_step_bypasses_scaler")
        effect = (
            "That doubles each update, and applies those that the scaler skips for an overflow."
        )
        if direct is first:
            effect = "The first time they are still scaled, and may hold infinities."
        yield Finding.at(
            direct.line,
            "optimizer_stepped_twice",
            f"The optimiser steps twice on the same gradients, at {first.line} and {second.line}. "
            f"{effect}",
            f"{words.step}  # it calls {words.optimizer}.step() itself, so remove that call\n"
            f"{words.update}",
        )

    def _check_direct_step(self, update: Update) -> Results:
        """Check a step that the scaler has no part in, while the script does use a scaler."""
        gradients = self._gradients_of(update.optimizer)
        scale = max((x.scale for x in _passes_in(gradients)), default=1.0)
        if scale == 1 or self.record.has_found("optimizer_stepped_twice"):
            return
        is_unscaled = any(x.unscaled_at for x in gradients)
        too_large = 1.0 if is_unscaled else scale / (_shrinkage(gradients) or 1.0)
        if not update.has_finite_gradients:
            harm = "that hold infinities or NaNs. The scaler would have skipped this step."
        elif too_large >= _HARMFUL:
            harm = f"that are still scaled, and so {times(too_large)} too large."
        else:
            yield Note(
                "optimizer_step_bypasses_scaler",
                f"The optimiser at {update.line} steps without the scaler, so an overflow would "
                "not be skipped. None has reached it in this run.",
            )
            return
        words = Words(self._scaler, update.optimizer)
        yield Finding.at(
            update.line,
            "optimizer_step_bypasses_scaler",
            f"This optimiser steps without the scaler, on gradients {harm}",
            f"{words.step}  # in place of {words.optimizer}.step()\n"
            f"{words.update}  # once, after all optimisers",
        )


def _memory_of(value: Any) -> int | None:
    """Return what a tensor has in common with its `.data` and its views, or else None."""
    value = watching.local_values(value)
    return value.untyped_storage().data_ptr() if watching.is_plain(value) else None


def _passes_in(gradients: list[_Gradient]) -> list[Backward]:
    return list(dict.fromkeys(x for gradient in gradients for x in gradient.passes))


def _norm_now(gradients: list[_Gradient]) -> float:
    return total_norm(x.parameter.grad for x in gradients if x.parameter.grad is not None)


def _shrinkage(gradients: list[_Gradient]) -> float | None:
    """Return by what factor the gradients have shrunk since backward, if that can be told."""
    measured = [x for x in gradients if x.norm is not None]
    before, now = total_norm(x.norm for x in measured if x.norm is not None), _norm_now(measured)
    return before / now if now > 0 and math.isfinite(before / now) else None
