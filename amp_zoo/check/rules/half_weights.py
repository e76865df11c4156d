"""Find the harm of trained weights that are half: lost updates, and optimiser state in half.

While the optimiser steps, each of its ops on a few weights is computed on fp32 twins too.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_zoo.check.clues import Clues, FindingWithClues
from amp_zoo.check.record import Covered, Dtypes, Explained, Gap, Results
from amp_zoo.check.rules.rule import Context, Kind, Rule
from amp_zoo.diagnosis.finding import Finding, Note
from amp_zoo.diagnosis.values import dtype_name, norm
from amp_zoo.diagnosis.wording import float_cure
from amp_zoo.precision.tensors import HALF_DTYPES, is_dense, tensors_in
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.precision.torch_private.watching import local_values
from amp_zoo.probe import ops
from amp_zoo.probe.events import ScalerError, Update, parameters_of, total_norm
from amp_zoo.probe.frames import Line, users_line
from amp_zoo.probe.twins import Twins, can_have_twin

_MOST_TENSORS, _MOST_VALUES = 24, 1_000_000
LEAST_KEPT = 0.6  # of the updates' size
_MOST_GROWTH = 3
_STEPS_TO_JUDGE = 50  # a warm-up's first updates are too small to go by
_MADE_UP_FOR = 0.3  # what may be left of a rounding error that the state has taken up
_COMPENSATED = "# Or keep them, and use an optimiser with Kahan summation or stochastic rounding."
KEEP_UPDATES = "State: the weights keep their updates, and the optimiser's state its range."


@dataclasses.dataclass
class _Trial:
    """One optimiser's updates, beside those that it makes in fp32."""

    line: Line
    model: str
    dtype: torch.dtype
    rate: float  # at the last measured step
    intended: float = 0.0  # the sums over all measured steps of the twins' moves,
    kept: float = 0.0  # of the real ones in their direction,
    moved: float = 0.0  # and of the real ones in any direction
    last_step: int = -2
    twins: Twins = dataclasses.field(default_factory=Twins)


@dataclasses.dataclass
class _Weight:
    """A sampled weight, as it was before the update."""

    parameter: Tensor
    before: Tensor
    state_errors: dict[Any, Tensor]  # each state tensor's, against its twin


class HalfWeights(Rule):
    kinds = {
        "half_weights_with_scaler": Kind("Trained weights are fp16", "the scaler raises"),
        "half_weights_lose_updates": Kind(
            "Updates round away", "weights move under 60% as far as in fp32"
        ),
        "half_optimizer_state": Kind(
            "The optimiser's state or its eps is 0",
            "weights move 3 times as far as in fp32, or to NaN",
        ),
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trials: weakref.WeakKeyDictionary[Optimizer, _Trial] = weakref.WeakKeyDictionary()
        self._all_trials: list[_Trial] = []
        self._twins: Twins | None = None  # of the optimiser that is stepping
        self._sample: list[_Weight] = []

    def on_scaler_error(self, failure: ScalerError) -> Results:
        weights = parameters_of(failure.optimizer) if failure.optimizer else ()
        trained = [x for x in weights if x.grad is not None and x.grad.dtype == torch.float16]
        if not trained or not isinstance(failure.error, ValueError):
            return
        line, model = self._origin(trained[0], users_line())
        yield Finding.at(
            line,
            "half_weights_with_scaler",
            f"{len(trained)} of the trained weight tensors are fp16, so their gradients are too. "
            f"Unscaled, those would round to 0, so at {users_line()} the scaler raises "
            f'"{failure.error}"',
            float_cure(model, torch.float16),
        )
        yield Explained(failure.error)

    def before_update(self, update: Update) -> Results:
        optimizer, loop = update.optimizer, self.loop
        self._twins, self._sample, self.recorder.shows_optimizer = None, [], False
        trial = self._trials.get(optimizer)
        if not loop.is_measured_step and optimizer in self._trials:
            return
        trained = [x for x in parameters_of(optimizer) if x.grad is not None]
        if trained and (loop.step - loop.skipped_steps <= 1 or optimizer not in self._trials):
            yield from _described(optimizer, trained)
        half = [x for x in trained if _has_half(x, optimizer)]
        if not half:
            if trained and trial is None:
                self._trials[optimizer] = None  # type: ignore[assignment]
                yield Covered(id(optimizer), "State: the trained weights and their state are fp32.")
            return
        if trial is None:
            tensors = tensors_in([half[0], optimizer.state.get(half[0], {})])
            dtype = next(x.dtype for x in tensors if x.dtype in HALF_DTYPES)
            line, model = self._origin(half[0], update.line)
            trial = _Trial(line, model, dtype, _rate(optimizer))
            self._trials[optimizer] = trial
            self._all_trials.append(trial)
            yield Gap(
                id(trial), f"no update of the half weights ({line}) could be compared with fp32."
            )
        if update.has_finite_gradients:
            self._begin(optimizer, trial, _some(half))

    def _begin(self, optimizer: Optimizer, trial: _Trial, weights: list[Tensor]) -> None:
        # From one step to the next the state's twins go on, as the real state may have been lost.
        if trial.last_step != self.loop.step - 1:
            trial.twins.clear()
        trial.last_step, twins = self.loop.step, trial.twins
        for parameter in weights:
            for tensor in map(local_values, tensors_in((parameter, parameter.grad))):
                twins.forget(tensor)
                twins.start(tensor)
            state = _state_of(parameter, optimizer)
            errors = {key: x - twins.start(x) for key, x in state.items()}
            self._sample.append(
                _Weight(parameter, twins.start(local_values(parameter)).detach().clone(), errors)
            )
        self._twins, self.recorder.shows_optimizer = twins, True

    def before_op(
        self, op: Any, facts: OpFacts, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        if self._twins is None or not self.recorder.in_optimizer:
            return None
        if facts.is_seeded:
            return functools.partial(_twin_without_noise, self._twins)
        return self._twins.follow(op, args, kwargs)

    def after_update(self, update: Update) -> Results:
        twins, sample, optimizer = self._twins, self._sample, update.optimizer
        self._twins, self._sample, self.recorder.shows_optimizer = None, [], False
        if twins is None:
            return
        pairs = [(x, twins.get(local_values(x.parameter))) for x in sample]
        known = [(x, after.detach()) for x, after in pairs if after is not None]
        if not known or not math.isfinite(total_norm(after for _, after in known)):
            return
        trial, broken = self._trials[optimizer], 0
        for weight, after in known:
            values = local_values(weight.parameter).detach().float()
            broken += int((~values.isfinite()).sum())
            if _state_makes_up_for(after - values, after, weight, optimizer, twins):
                values = after
            real, intended = values - weight.before, after - weight.before
            trial.intended += float(intended.abs().sum())
            trial.kept += float((real * intended.sign()).sum())
            trial.moved += float(real.abs().sum())
        if trial.intended > 0:
            yield Covered(id(trial), KEEP_UPDATES)
        if broken:
            total = sum(after.numel() for _, after in known)
            harm = f"This step made {broken} of {total} sampled weights inf or NaN"
            yield _half_state(trial, optimizer, harm)
        elif trial.moved > _MOST_GROWTH * trial.intended > 0 and optimizer.state:
            harm = f"The updates are {trial.moved / trial.intended:.3g} times too large"
            if trial.kept > 1.5 * trial.intended:  # random rounding moves as much, but both ways
                yield _half_state(trial, optimizer, harm)
        earlier_rate, trial.rate = trial.rate, _rate(optimizer)
        if self.loop.step >= _STEPS_TO_JUDGE and trial.rate <= earlier_rate:
            yield from self._judge(trial)
        if not self.loop.is_measured(self.loop.step + 1):
            twins.clear()

    def on_end(self) -> Results:
        for trial in self._all_trials:
            yield from self._judge(trial)

    def _judge(self, trial: _Trial) -> Results:
        if not trial.intended > 0 or self.record.has_found("half_optimizer_state"):
            return
        name, kept = dtype_name(trial.dtype), max(trial.kept / trial.intended, 0.0)
        if kept < LEAST_KEPT:
            yield lost_updates(trial.line, trial.model, trial.dtype, kept)
        elif math.isfinite(kept):
            yield Note(
                "half_weights_lose_updates",
                f"The trained weights or the optimiser's state are {name} ({trial.line}). The "
                f"weights moved {kept:.0%} as far as in fp32; smaller updates would round away.",
            )

    def _origin(self, weight: Tensor, default: Line) -> tuple[Line, str]:
        """Return the line that made a weight half, and the variable that holds its module."""
        for _, expression, model, _ in self.names.variables():
            for module in model.modules():
                if any(x is weight for x in module.parameters(recurse=False)):
                    return self.examiner.casts.get(module, default), expression
        return default, "model"


def lost_updates(line: Line, model: str, dtype: torch.dtype, kept: float) -> Finding:
    return FindingWithClues.at(
        line,
        "half_weights_lose_updates",
        f"The trained weights are {dtype_name(dtype)}, and an update under half a unit in their "
        f"last place rounds away. They moved {max(kept, 0):.0%} as far as fp32 weights would have.",
        f"{float_cure(model, dtype)}\n{_COMPENSATED}",
        clues=Clues(other_way=_COMPENSATED),
    )


def _state_makes_up_for(
    lost: Tensor, exact: Tensor, weight: _Weight, optimizer: Optimizer, twins: Twins
) -> bool:
    """Return whether the state holds what an update lost: as Kahan's sum, or as fp32 weights."""
    for key, state in _state_of(weight.parameter, optimizer).items():
        if state.shape != lost.shape:
            continue
        taken = state - twins.exact(state) - weight.state_errors.get(key, 0)
        left = [lost - taken, lost + taken] if state.dtype in HALF_DTYPES else [exact - state]
        if min(map(norm, left)) < _MADE_UP_FOR * norm(lost):
            return True
    return False


def _twin_without_noise(twins: Twins, noise: Any) -> None:
    """Give random numbers their mean as a twin, so that stochastic rounding has no part in it."""
    for tensor in filter(can_have_twin, ops.op_tensors([noise])):
        is_uniform = tensor.min() >= 0 and tensor.max() < 1
        twins.start(tensor).fill_(0.5 if is_uniform else 0.0)


def _half_state(trial: _Trial, optimizer: Optimizer, harm: str) -> Finding:
    name, eps = dtype_name(trial.dtype), optimizer.defaults.get("eps")
    is_lost = isinstance(eps, float) and torch.tensor(eps).to(trial.dtype) == 0
    return Finding.at(
        trial.line,
        "half_optimizer_state",
        f"{type(optimizer).__name__} keeps its state in {name}, where the squares of small "
        f"gradients are 0{f', and so is its eps of {eps:g}' if is_lost else ''}. {harm}, where "
        "the same optimiser in fp32 took a normal step on the same gradients.",
        float_cure(trial.model, trial.dtype),
    )


def _described(optimizer: Optimizer, trained: list[Tensor]) -> Results:
    yield Dtypes("trained weights", _dtypes(trained))
    if state := [x for x in tensors_in(list(optimizer.state.values())) if x.ndim]:
        yield Dtypes("optimiser state", _dtypes(state))


def _state_of(weight: Tensor, optimizer: Optimizer) -> dict[Any, Tensor]:
    state = optimizer.state.get(weight, {})
    tensors = {key: local_values(x) for key, x in state.items() if isinstance(x, Tensor) and x.ndim}
    return {key: x for key, x in tensors.items() if x.dtype in (*ops.WIDE, torch.float32)}


def _has_half(weight: Tensor, optimizer: Optimizer) -> bool:
    values = [weight, *optimizer.state.get(weight, {}).values()]
    return any(getattr(x, "dtype", None) in HALF_DTYPES for x in values)


def _some(weights: list[Tensor]) -> list[Tensor]:
    """Return evenly spaced weights, few enough to copy."""
    weights = [x for x in weights if x.grad is not None and is_dense(x.grad)]
    small = [x for x in weights if x.numel() <= _MOST_VALUES]
    small = small or sorted(weights, key=Tensor.numel)[:1]
    return small[:: len(small) // _MOST_TENSORS | 1][:_MOST_TENSORS]


def _rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr") or 0)


def _dtypes(tensors: list[Tensor]) -> str:
    return " and ".join(sorted({dtype_name(x.dtype) for x in tensors}))
