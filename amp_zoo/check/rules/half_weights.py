"""Find the harm of trained weights that are half: lost updates, and optimiser state in half."""

import collections
import copy
import dataclasses
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.check.callers import users_line
from amp_zoo.check.events import Rule, Update, parameters_of, total_norm
from amp_zoo.check.replay.recorder import Forward
from amp_zoo.diagnosis.source import Line
from amp_zoo.diagnosis.values import dtype_name
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in, upcast
from amp_zoo.precision.torch_private import watching

_MOST_TENSORS, _MOST_VALUES = 24, 4_000_000
_LEAST_KEPT = 0.6  # of the updates' size
_MOST_GROWTH = 3
_STEPS_TO_JUDGE = 50  # a warm-up's first updates are too small to go by


@dataclasses.dataclass
class _Trial:
    """One optimiser's updates, beside those of a twin that has fp32 weights and state."""

    line: Line
    cure: str
    dtype: torch.dtype
    rate: float  # at the last measured step
    intended: float = 0.0  # the sums over all measured steps of the twin's moves,
    kept: float = 0.0  # of the real ones in their direction,
    moved: float = 0.0  # and of the real ones in any direction
    last_step: int = -2
    state: dict[int, Any] = dataclasses.field(default_factory=dict)  # the twin's, by weight


class HalfWeights(Rule):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trials: dict[int, _Trial] = {}  # by optimiser
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []  # weight, before, the twin's after

    def on_cast(self, module: nn.Module, line: Line) -> None:
        self.names.casts[module] = line

    def before_forward(self, forward: Forward) -> None:
        self._modules.add(forward.module)

    def on_scaler_error(self, error: Exception, scaler: GradScaler, optimizer: Any) -> None:
        if "unscale FP16 gradients" not in str(error):
            return
        weights = [x for x in parameters_of(optimizer) if x.dtype == torch.float16]
        trained = [x for x in weights if x.grad is not None]
        line, variable = self._origin(trained[0], users_line())
        self.journal.find(
            "half_weights_with_scaler",
            line,
            f"{len(trained)} of the trained weight tensors are fp16, so their gradients are too. "
            f'Unscaled, those would round to 0, so at {users_line()} the scaler raises "{error}"',
            float_cure(variable, torch.float16),
        )
        self.journal.explained_error = error

    def before_update(self, update: Update) -> None:
        self._pending = []
        if not self.journal.is_measured_step:
            return
        optimizer = update.optimizer
        trained = [x for x in parameters_of(optimizer) if x.grad is not None]
        self._describe(optimizer, trained)
        weights = _some([x for x in trained if _has_half(x, optimizer)])
        is_scaled = getattr(optimizer, "grad_scale", None) is not None  # a fused step unscales
        if not weights or is_scaled or not update.has_finite_gradients:
            return
        if (trial := self._trials.get(id(optimizer))) is None:
            half = tensors_in([weights[0], optimizer.state.get(weights[0], {})])
            dtype = next(x.dtype for x in half if x.dtype in HALF_DTYPES)
            line, variable = self._origin(weights[0], update.line)
            trial = _Trial(line, float_cure(variable, dtype), dtype, _rate(optimizer))
            self._trials[id(optimizer)] = trial
        self._pending = _step_twin(optimizer, weights, trial, self.journal.step)
        if not self._pending:
            name = type(optimizer).__name__
            text = f"The half weights of {name} were not checked for updates that round away."
            self.journal.note("half_weights_lose_updates", text)

    def after_update(self, update: Update) -> None:
        pending, self._pending = self._pending, []
        if not pending or not math.isfinite(total_norm(x for _, _, x in pending)):
            return
        trial = self._trials[id(update.optimizer)]
        broken = sum(int((~weight.isfinite()).sum()) for weight, _, _ in pending)
        for weight, before, after in pending:
            real, intended = weight.detach().float() - before, after - before
            trial.intended += float(intended.abs().sum())
            trial.kept += float((real * intended.sign()).sum())
            trial.moved += float(real.abs().sum())
        if broken:
            total = sum(x.numel() for x, _, _ in pending)
            harm = f"This step made {broken} of {total} sampled weights inf or NaN"
            self._find_half_state(trial, update.optimizer, harm)
        elif trial.moved > _MOST_GROWTH * trial.intended > 0 and update.optimizer.state:
            harm = f"The updates are {trial.moved / trial.intended:.3g} times too large"
            if trial.kept > 1.5 * trial.intended:  # random rounding moves as much, but both ways
                self._find_half_state(trial, update.optimizer, harm)
        earlier_rate, trial.rate = trial.rate, _rate(update.optimizer)
        if self.journal.step >= _STEPS_TO_JUDGE and trial.rate <= earlier_rate:
            self._judge(trial)

    def on_end(self) -> None:
        for trial in self._trials.values():
            self._judge(trial)

    def _find_half_state(self, trial: _Trial, optimizer: Optimizer, harm: str) -> None:
        name, eps = dtype_name(trial.dtype), optimizer.defaults.get("eps")
        is_lost = isinstance(eps, float) and torch.tensor(eps).to(trial.dtype) == 0
        self.journal.find(
            "half_optimizer_state",
            trial.line,
            f"{type(optimizer).__name__} keeps its state in {name}, where the squares of small "
            f"gradients are 0{f', and so is its eps of {eps:g}' if is_lost else ''}. {harm}, where "
            "the same optimiser in fp32 took a normal step on the same gradients.",
            trial.cure,
        )

    def _judge(self, trial: _Trial) -> None:
        if not trial.intended > 0 or self.journal.has_found("half_optimizer_state"):
            return
        name, kept = dtype_name(trial.dtype), max(trial.kept / trial.intended, 0.0)
        if kept < _LEAST_KEPT:
            self.journal.find(
                "half_weights_lose_updates",
                trial.line,
                f"The trained weights are {name}, and an update under half a unit in their last "
                f"place rounds away. They moved {kept:.0%} as far as fp32 weights would have.",
                trial.cure,
            )
        elif math.isfinite(kept):
            self.journal.note(
                "half_weights_lose_updates",
                f"The trained weights or the optimiser's state are {name} ({trial.line}). The "
                f"weights moved {kept:.0%} as far as in fp32; smaller updates would round away.",
            )

    def _describe(self, optimizer: Optimizer, trained: list[Tensor]) -> None:
        if self.journal.step - self.journal.skipped_steps > 1 or not trained:
            return
        self.journal.dtypes["trained weights"] = _dtypes(trained)
        state = [x for x in tensors_in(list(optimizer.state.values())) if x.ndim]
        if state:
            self.journal.dtypes["optimiser state"] = _dtypes(state)
        self.journal.checked[type(self).__name__] = (
            "State: the weights keep their updates, and the optimiser's state its range."
        )

    def _origin(self, weight: Tensor, default: Line) -> tuple[Line, str]:
        """Return the line that made a weight half, and the variable that holds its module."""
        for outermost in self._modules:
            for module in outermost.modules():
                if any(x is weight for x in module.parameters(recurse=False)):
                    return self.names.casts.get(module, default), self.names.owner_of(outermost)[0]
        return default, "model"


def float_cure(variable: str, dtype: torch.dtype, needs_scaler: bool = True) -> str:
    needs_scaler &= dtype == torch.float16
    scaler = "\n# ... and a GradScaler, as fp16 needs one" * needs_scaler
    return (
        f"{variable}.float()  # or leave the cast out: autocast makes the half copies\n"
        f'with torch.autocast("cuda", dtype={dtype}):\n'
        f"    ...  # the forward pass, on fp32 inputs{scaler}"
    )


def _step_twin(
    optimizer: Optimizer, weights: list[Tensor], trial: _Trial, step: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Step fp32 copies of some weights. Return each weight, its values, and its copy's after."""
    copies = {id(x): x.detach().to(torch.float32, copy=True) for x in weights}
    state: dict[Tensor, Any] = collections.defaultdict(dict)
    for weight in weights:
        assert weight.grad is not None
        copies[id(weight)].grad = weight.grad.to(torch.float32, copy=True)
        # From one step to the next the twin keeps its own state, which the real one may have lost.
        own = trial.state.get(id(weight)) if trial.last_step == step - 1 else None
        state[copies[id(weight)]] = own or upcast(copy.deepcopy(optimizer.state.get(weight, {})))
    groups = [
        group | {"params": [copies[id(x)] for x in group["params"] if id(x) in copies]}
        for group in optimizer.param_groups
    ]
    twin = watching.optimizer_twin(optimizer, groups, state)
    if twin is None or isinstance(twin, torch.optim.LBFGS):
        return []
    with torch.random.fork_rng([x.device for x in weights[:1] if x.is_cuda]):
        twin.step()
    trial.state, trial.last_step = {key: state[x] for key, x in copies.items()}, step
    return [(x, x.detach().to(torch.float32, copy=True), copies[id(x)]) for x in weights]


def _has_half(weight: Tensor, optimizer: Optimizer) -> bool:
    values = [weight, *optimizer.state.get(weight, {}).values()]
    return any(getattr(x, "dtype", None) in HALF_DTYPES for x in values)


def _some(weights: list[Tensor]) -> list[Tensor]:
    """Return evenly spaced weights, few enough to copy."""
    small = [x for x in weights if x.numel() * 4 <= _MOST_VALUES]
    small = small or sorted(weights, key=Tensor.numel)[:1]
    return small[:: len(small) // _MOST_TENSORS | 1][:_MOST_TENSORS]


def _rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr") or 0)


def _dtypes(tensors: list[Tensor]) -> str:
    return " and ".join(sorted({dtype_name(x.dtype) for x in tensors}))
