"""How far a half pass may stray from fp32 before it counts as a symptom.

No fixed threshold will do: some healthy networks amplify any rounding a hundredfold. So the
tolerance follows a noise floor: the error of fp32 passes in which the layers' weights are as
inexact as in half. That much is the price of all AMP.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.choices import Choices
from amp_zoo.diagnosis.subject import LAYERS, Outcome, Subject
from amp_zoo.diagnosis.trace import hookable, running
from amp_zoo.errors import UserError
from amp_zoo.precision.tensors import tensors_in
from amp_zoo.precision.torch_private import unobserved

Quantity = tuple[Literal["loss", "gradient", "parameter", "input"], str]
WHOLE_GRADIENT: Quantity = ("gradient", "")

_LEAST_TOLERANCE = {"loss": 0.05, "gradient": 0.05, "parameter": 0.1, "input": 0.1}
_BLIND = 0.3  # a tolerance for the whole gradient above which faults could hide under it
_WORDS = {
    "gradient": "the gradient",
    "loss": "the term {}",
    "parameter": "the gradient of {}",
    "input": "the input of {}",
}
_MERE_NOISE = 0.25  # a gradient that the floor moves by this much has no value to speak of
_NEGLIGIBLE = 1e-3  # of the whole gradient's typical element, or of all loss terms
_ROUNDING = 0.25  # the RMS of a rounding error, in epsilons
_PLAIN_FLOORS, _PARAMETER_FLOORS = 2, 3


@dataclasses.dataclass(frozen=True)
class Symptom:
    kind: Literal["exception", "loss_not_finite", "gradient_not_finite", "lost", "inaccurate"]
    text: str
    quantity: Quantity = WHOLE_GRADIENT
    error: float = math.inf

    @property
    def is_fatal(self) -> bool:
        return self.kind not in ("lost", "inaccurate")


class Reference:
    """The fp32 pass, and the noise around it for one half dtype."""

    def __init__(self, subject: Subject, dtype: torch.dtype) -> None:
        self.subject, self.dtype = subject, dtype
        self.choices = Choices(kinks=True)
        self.outcome = subject.run(running(self.choices.record))
        self.fault = fatal_symptom(self.outcome)
        self._sizes = {name: _norm(x) for name, x in self.outcome.gradients.items()}
        self._noise: dict[Quantity, list[float]] = defaultdict(list)
        self._knows_parameter_noise = False
        if self.fault:
            return
        if not any(self._sizes.values()):
            raise UserError(
                "The loss gives no parameter a gradient, so there is nothing to compare."
            )
        count = sum(x.numel() for x in self.outcome.gradients.values())
        self._typical_element = math.hypot(*self._sizes.values()) / math.sqrt(count)
        for seed in range(_PLAIN_FLOORS):
            self._measure_noise(seed, in_gradients=False)
        if self.floor(WHOLE_GRADIENT) > _LEAST_TOLERANCE["gradient"]:
            self._require_repeatable()

    def symptom(self, outcome: Outcome) -> Symptom | None:
        if fatal := fatal_symptom(outcome):
            return fatal
        errors = self.errors(outcome)
        symptom = self._worst(errors, outcome)
        if (
            symptom
            and symptom.quantity[0] in ("parameter", "loss")
            and not self._knows_parameter_noise
        ):
            # One parameter's gradient may be a sum that cancels, and so show backward's rounding.
            self._knows_parameter_noise = True
            for seed in range(_PARAMETER_FLOORS):
                self._measure_noise(_PLAIN_FLOORS + seed, in_gradients=True)
            return self._worst(errors, outcome)
        return symptom

    def errors(self, outcome: Outcome) -> dict[Quantity, float]:
        """Of each loss term, each parameter's gradient and the whole one, relative to fp32."""
        losses, true = self.outcome.losses, self.outcome.gradients
        least_loss = _NEGLIGIBLE * sum(map(abs, losses.values()))
        gaps = {name: _norm(x - outcome.gradients.get(name, 0)) for name, x in true.items()}
        return {
            WHOLE_GRADIENT: math.hypot(*gaps.values()) / math.hypot(*self._sizes.values()),
            **{
                ("loss", name): _ratio(outcome.losses.get(name, 0.0) - x, max(abs(x), least_loss))
                for name, x in losses.items()
            },
            **{("parameter", name): _ratio(gap, self._sizes[name]) for name, gap in gaps.items()},
            **{
                ("input", name): _ratio(_norm(x - outcome.layer_inputs[name]), _norm(x))
                for name, x in self.outcome.layer_inputs.items()
                if x.shape == getattr(outcome.layer_inputs.get(name), "shape", None)
            },
        }

    @property
    def is_noisy(self) -> bool:
        return self.tolerance(WHOLE_GRADIENT) > _BLIND

    def floor(self, quantity: Quantity) -> float:
        samples = self._noise[quantity]
        return math.hypot(*samples) / math.sqrt(len(samples)) if samples else math.inf

    def tolerance(self, quantity: Quantity) -> float:
        (kind, name), floor = quantity, self.floor(quantity)
        if kind == "gradient":  # large errors saturate, so their ratios are smaller
            return max(_LEAST_TOLERANCE[kind], min(7 * floor, 4 * floor + 0.1))
        if kind == "input":
            return max(_LEAST_TOLERANCE[kind], 7 * floor)
        # The noise of a single number can be small by luck.
        count = self.outcome.gradients[name].numel() if kind == "parameter" else 1
        return max(_LEAST_TOLERANCE[kind], (6 + 18 / count) * floor)

    def _worst(self, errors: dict[Quantity, float], outcome: Outcome) -> Symptom | None:
        suspects = [x for x in errors if self._is_telling(x, outcome)]
        for quantity in suspects:
            if quantity[0] == "parameter" and quantity[1] not in outcome.gradients:
                return Symptom("lost", f"{quantity[1]} gets no gradient", quantity, 1.0)
        excess = {x: errors[x] / self.tolerance(x) for x in suspects}
        if max(excess.values()) <= 1:
            return None
        worst = max(excess, key=excess.__getitem__)
        # The whole gradient and the first damaged input are steadier guides than one parameter.
        steady = (x for x in excess if x[0] in ("gradient", "input") and excess[x] > 1)
        worst = next(steady, worst)
        text = (
            f"{_WORDS[worst[0]].format(worst[1])} is off by {errors[worst]:.0%}, where ordinary "
            f"rounding explains {self.floor(worst):.1%}"
        )
        return Symptom("inaccurate", text, worst, errors[worst])

    def _is_telling(self, quantity: Quantity, outcome: Outcome) -> bool:
        kind, name = quantity
        if (
            kind == "input"
        ):  # noise builds up with depth, so these still tell where gradients do not
            return self.is_noisy and bool(self._sizes.get(f"{name}.weight"))
        if kind != "parameter":
            return True
        # A gradient that is truly zero is noise in fp32, and larger noise in half.
        size, gradients = self._sizes[name], self.outcome.gradients
        if not size or self.floor(("parameter", name)) > _MERE_NOISE:
            return False
        if size > _NEGLIGIBLE * self._typical_element * math.sqrt(gradients[name].numel()):
            return True
        return name not in outcome.gradients or _norm(outcome.gradients[name]) < 2 * size

    def _require_repeatable(self) -> None:
        again = self.subject.run(running(self.choices.follower(always=True)))
        if not self.errors(again)[WHOLE_GRADIENT] < self.floor(WHOLE_GRADIENT) / 4:
            raise UserError(
                "Two fp32 calls of loss_fn give different gradients. It must use the same batch "
                "each time; draws from the global generators are fine."
            )

    def _measure_noise(self, seed: int, in_gradients: bool) -> None:
        blur = _Blur(self.subject, _ROUNDING * torch.finfo(self.dtype).eps, seed)
        follower = running(self.choices.follower(always=True))
        noisy = self.subject.run(follower, prepare=functools.partial(blur.apply, in_gradients))
        for quantity, error in self.errors(noisy).items():
            if quantity != WHOLE_GRADIENT or not in_gradients:
                self._noise[quantity].append(math.inf if math.isnan(error) else error)


class _Blur:
    def __init__(self, subject: Subject, size: float, seed: int) -> None:
        self._subject, self._size = subject, size
        self._generator = torch.Generator().manual_seed(seed)

    def apply(self, in_gradients: bool) -> None:
        for weight in _multiplied_weights(self._subject.model):
            weight.data = weight.data * self._factors(weight.shape).to(weight)
        for module in hookable(self._subject.modules).values():
            if in_gradients and next(module.parameters(recurse=False), None) is not None:
                module.register_forward_hook(self._blur_gradients)

    def _factors(self, shape: Iterable[int]) -> Tensor:
        with unobserved():
            return 1 + self._size * torch.randn(
                tuple(shape), generator=self._generator, device="cpu"
            )

    def _blur_gradients(self, module: nn.Module, args: Any, output: Any) -> None:
        for x in tensors_in(output):
            if x.grad_fn is not None:
                x.register_hook(lambda g: None if g is None else g * self._factors(g.shape).to(g))


def _multiplied_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those that any AMP rounds. Other tables may be rounded by mistake, which must still show."""
    matrices = {x for x in model.parameters() if x.dim() > 1 and x.is_floating_point()}
    layers = (module for module in model.modules() if isinstance(module, LAYERS))
    known = matrices & {x for module in layers for x in module.parameters()}
    return (
        known if 2 * sum(map(Tensor.numel, known)) > sum(map(Tensor.numel, matrices)) else matrices
    )


def fatal_symptom(outcome: Outcome) -> Symptom | None:
    if outcome.error is not None:
        message = (str(outcome.error).strip().splitlines() or [""])[0]
        return Symptom("exception", f"{type(outcome.error).__name__}: {message}")
    for name, value in outcome.losses.items():
        if not math.isfinite(value):
            return Symptom(
                "loss_not_finite", f"{'the' if name == 'loss' else 'the term'} {name} is {value}"
            )
    for name, gradient in outcome.gradients.items():
        if not gradient.isfinite().all():
            return Symptom("gradient_not_finite", f"the gradient of {name} is not finite")
    return None


def _norm(tensor: Tensor) -> float:
    """Gradients of 1e-30 are real, and their squares are not, in fp32."""
    size = float(torch.linalg.vector_norm(tensor))
    if 1e-12 < size < math.inf or not tensor.numel():
        return size
    peak = float(tensor.abs().max())
    return peak * float(torch.linalg.vector_norm(tensor / peak)) if 0 < peak < math.inf else peak


def _ratio(gap: float, size: float) -> float:
    return abs(gap) / size if size else math.inf if gap else 0.0
