"""Compare a half pass with the fp32 reference, and decide whether the difference is a symptom.

No fixed threshold will do: some healthy networks amplify any rounding a hundredfold. So the
tolerance follows a noise floor: the error of fp32 passes in which the layers' weights are as
inexact as in half. That much is the price of all AMP.
"""

import copy
import dataclasses
import math
import traceback
from collections import defaultdict
from typing import Any, Literal

import torch

from amp_zoo.diagnosis.choices import Choices
from amp_zoo.diagnosis.noise import Noise, amplified_layers
from amp_zoo.diagnosis.ranges import Ranges
from amp_zoo.diagnosis.subject import Outcome, Subject
from amp_zoo.diagnosis.trace import MeasurementError, Runner, Trace, with_fp32_attention
from amp_zoo.diagnosis.values import norm, ratio
from amp_zoo.errors import UserError
from amp_zoo.precision.torch_private.ops import facts_of
from amp_zoo.probe.calls import Call
from amp_zoo.probe.frames import error_text
from amp_zoo.probe.ops import involves_half, widened, widened_arguments, written_arguments

Quantity = tuple[Literal["loss", "gradient", "parameter", "input", "output"], str]
WHOLE_GRADIENT: Quantity = ("gradient", "")

LEAST_TOLERANCE = {"loss": 0.05, "gradient": 0.05, "parameter": 0.1, "input": 0.1, "output": 0.1}
_WORDS = {
    "gradient": "the gradient",
    "loss": "the term {}",
    "parameter": "the gradient of {}",
    "input": "the input of {}",
    "output": "{}",
}
_BLIND = 0.3  # a tolerance for the whole gradient above which faults could hide under it
_MERE_NOISE = 0.25  # a gradient that the noise floor moves by this much has no value to speak of
_NEGLIGIBLE = 1e-3  # of the whole gradient's typical element, or of all loss terms
_BEYOND_DOUBT = 2.5  # times the tolerance; one more sample of the noise would not explain that
_MOST_SAMPLES = 4
_LARGE_FLOOR = 0.1  # above this, it is worth a pass to ask whether a few layers cause it all
_WRONG_INTEGERS = 0.01  # the fraction that is tolerated in an output that the noise leaves alone
_CANCELLED = 1e-5  # a sum that is this small beside its terms is only fp32's own rounding


@dataclasses.dataclass(frozen=True)
class Symptom:
    """What is wrong with a pass, as opposed to its cause."""

    kind: Literal[
        "exception",
        "loss_not_finite",
        "gradient_not_finite",
        "output_not_finite",
        "lost",
        "inaccurate",
    ]
    text: str
    quantity: Quantity = WHOLE_GRADIENT
    error: float = math.inf
    maker: Call | None = None  # of the tensor that is not finite
    raised: Exception | None = None

    @property
    def is_fatal(self) -> bool:
        return self.kind not in ("lost", "inaccurate")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one pass differs from the reference. It is far smaller than the pass's gradients."""

    fatal: Symptom | None
    errors: dict[Quantity, float]  # relative to fp32
    gradient_norms: dict[str, float]  # unscaled


class Reference:
    """The fp32 pass, and the noise floor around it for one half dtype."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.dtype = torch.float16  # the one whose noise is measured; see `for_dtype`
        self.overrides_casts = True  # whether the model's own casts to half give fp32
        self.choices: Choices
        self.outcome = self._run_fp32()
        self._norms = {name: norm(x) for name, x in self.outcome.gradients.items()}
        self._noise: dict[Quantity, list[float]] = defaultdict(list)
        self._samples = 0
        self._spared: list[str] = []  # layers that the noise leaves exact
        self.knows_free_noise = False  # that of a pass which makes its own choices
        # In eval mode a loss_fn that is written for training may well raise.
        self.fault = None if subject.sets_eval_mode else self._fatal(self.outcome, self._norms)
        if not (self.fault or subject.is_evaluating or any(self._norms.values())):
            raise UserError(
                "The loss gives no parameter a gradient, so there is nothing to compare."
            )
        count = sum(x.numel() for x in self.outcome.gradients.values())
        self._typical_element = math.hypot(*self._norms.values()) / math.sqrt(max(count, 1))

    def for_dtype(self, dtype: torch.dtype) -> "Reference":
        """Return a reference that shares this fp32 pass, with no noise measured yet."""
        other = copy.copy(self)
        other.dtype, other._noise, other._samples = dtype, defaultdict(list), 0
        other.knows_free_noise, other._spared = False, []
        other.choices = self.choices.without_noise()
        return other

    def is_same_forward_as(self, other: "Reference") -> bool:
        """Return whether two fp32 passes ran the same forward ops, and gave the same losses."""

        def ops(reference: Reference) -> list[Any]:
            calls = reference.outcome.trace.calls
            return [x.site for x in calls if x.inputs and x.line and not x.in_backward]

        own, theirs = ops(self), ops(other)
        return self.outcome.losses == other.outcome.losses and own == theirs[: len(own)]

    def with_noise_of(self, other: "Reference") -> "Reference":
        """Return a reference that shares this fp32 pass, and borrows another's noise floor."""
        borrower = copy.copy(self)
        borrower._noise = defaultdict(list, other._noise)
        return borrower

    def compare(self, outcome: Outcome) -> Comparison:
        """Compare a pass with this one, and free its gradients."""
        exact, losses = self.outcome, self.outcome.losses
        gaps, norms = dict(self._norms), {}
        while outcome.gradients:
            name = next(iter(outcome.gradients))
            gradient = outcome.gradients.pop(name)
            norms[name] = norm(gradient) / outcome.scale
            if name in gaps:
                gaps[name] = norm(exact.gradients[name].sub(gradient, alpha=1 / outcome.scale))
        errors: dict[Quantity, float] = {}
        if gaps:
            errors[WHOLE_GRADIENT] = math.hypot(*gaps.values()) / math.hypot(*self._norms.values())
        least_loss = _NEGLIGIBLE * sum(map(abs, losses.values()))
        for name, loss in losses.items():
            if math.isfinite(loss):
                gap = outcome.losses.get(name, 0.0) - loss
                errors["loss", name] = ratio(gap, max(abs(loss), least_loss))
        errors |= {("parameter", name): ratio(x, self._norms[name]) for name, x in gaps.items()}
        for name, x in exact.layer_inputs.items():
            if x.shape == getattr(outcome.layer_inputs.get(name), "shape", None):
                errors["input", name] = ratio(norm(x - outcome.layer_inputs[name]), norm(x))
        for name, output in exact.outputs.items():
            if name in outcome.outputs:
                errors["output", name] = output.error_of(outcome.outputs[name])
        outcome.layer_inputs = {}
        return Comparison(self._fatal(outcome, norms), errors, norms)

    def symptom(self, comparison: Comparison) -> Symptom | None:
        """Return a pass's worst symptom. While that is in doubt, measure the noise once more."""
        while (symptom := self.worst_symptom(comparison)) and self._samples < self._samples_for(
            symptom
        ):
            # One parameter's gradient may be a sum that cancels, and so show backward's rounding.
            self.measure_noise(in_gradients=symptom.quantity[0] == "parameter")
        return symptom

    def measure_noise(self, in_gradients: bool = False, follows: bool = True) -> None:
        """Add one sample to the noise floor, from an fp32 pass with slightly changed weights."""
        comparison = self.noisy_pass(in_gradients, follows)
        if self._samples == 0:
            comparison = self._spare_amplified_layers(comparison)
        self._samples += 1
        self.knows_free_noise |= not follows
        if comparison.fatal and comparison.fatal.kind == "exception":
            raise MeasurementError(f"a second fp32 pass stops with {comparison.fatal.text}")
        for quantity, error in comparison.errors.items():
            if quantity != WHOLE_GRADIENT or not in_gradients:
                self._noise[quantity].append(math.inf if math.isnan(error) else error)
        if self._samples == 1:
            self._require_repeatable()

    def noisy_pass(self, in_gradients: bool = False, follows: bool = True) -> Comparison:
        """Compare an fp32 pass whose weights are as inexact as half's."""
        noise = Noise(
            self.dtype, seed=self._samples, in_gradients=in_gradients, spared=self._spared
        )
        follower = self.choices.follower(always=True, random_only=not follows)
        budget = self.subject.budget
        activity, budget.activity = budget.activity, "measuring what ordinary rounding does"
        outcome = self._run(follower, noise=noise)
        budget.activity = activity
        return self.compare(outcome)

    def _spare_amplified_layers(self, noisy: Comparison) -> Comparison:
        """Measure again if a few cheap layers make the noise, so that it cannot excuse them."""
        error = noisy.errors.get(WHOLE_GRADIENT, 0.0)
        inputs = {name: x for (kind, name), x in noisy.errors.items() if kind == "input"}
        layers = amplified_layers(self.outcome.trace, inputs) if error > _LARGE_FLOOR else []
        if not layers:
            return noisy
        choices, self.choices, self._spared = self.choices, self.choices.without_noise(), layers
        quiet = self.noisy_pass()
        if quiet.errors[WHOLE_GRADIENT] < error / 4:
            return quiet
        self.choices, self._spared = choices, []
        return noisy

    @property
    def is_noisy(self) -> bool:
        """Whether ordinary rounding moves the gradient so far that a fault could hide in that."""
        return self.tolerance(WHOLE_GRADIENT) > _BLIND

    def floor(self, quantity: Quantity) -> float:
        """Return the error that ordinary rounding gives, or 0 if that has not been measured."""
        samples = self._noise[quantity]
        return math.hypot(*samples) / math.sqrt(len(samples)) if samples else 0.0

    def tolerance(self, quantity: Quantity) -> float:
        (kind, name), floor = quantity, self.floor(quantity)
        if kind == "gradient":  # large errors saturate, so their ratios are smaller
            return max(LEAST_TOLERANCE[kind], min(7 * floor, 4 * floor + 0.1))
        if kind == "input":
            return max(LEAST_TOLERANCE[kind], 7 * floor)
        count = 1
        if kind == "parameter":
            count = self.outcome.gradients[name].numel()
        elif kind == "output":
            if self.outcome.outputs[name].is_discrete and not floor:
                return _WRONG_INTEGERS
            count = max(self.outcome.outputs[name].shape.numel(), 1)
        least = LEAST_TOLERANCE[kind] / (10 if kind == "output" and self.subject.is_suspect else 1)
        # The noise of a single number can be small by luck.
        return max(least, (6 + 18 / count) * floor)

    def _run_fp32(self) -> Outcome:
        """Run the reference pass. An error that a plain fp32 pass does not have is ours."""
        self.choices = Choices(kinks=True)
        self.overridden_casts: list[Call] = []

        def watch_ranges(trace: Trace) -> None:
            self.ranges = Ranges(trace)

        outcome = self._run(self.choices.record, prepare=watch_ranges)
        if outcome.error is None or self.subject.is_evaluating:  # loss_fn may need training mode
            return outcome
        if isinstance(outcome.error, UserError):
            raise outcome.error
        _refuse_higher_order_op(outcome.error)
        if self.overridden_casts and self.overrides_casts:  # the code may read a half's bits
            self.overrides_casts = False
            return self._run_fp32()
        if error := self.subject.run(None).error:
            raise error
        raise MeasurementError(error_text(outcome.error)) from outcome.error

    def _run(self, runner: Runner, **options: Any) -> Outcome:
        """Run an fp32 pass, in which half inputs and the model's own casts to half give fp32."""
        runner = with_fp32_attention(runner)

        def in_fp32(call: Call, op: Any, args: Any, kwargs: Any) -> Any:
            if self.overrides_casts and not facts_of(op).is_view and involves_half(args, kwargs):
                self.overridden_casts = self.overridden_casts or [call]
                written = set(map(id, written_arguments(op, args, kwargs)))
                args, kwargs = widened_arguments(
                    op, args, kwargs, lambda x: x if id(x) in written else widened(x)
                )
            return runner(op, args, kwargs)

        return self.subject.run(in_fp32, **options)

    def _fatal(self, outcome: Outcome, gradient_norms: dict[str, float]) -> Symptom | None:
        """Return an exception or a value that is not finite, unless fp32 has the same."""
        exact = None if outcome is self.outcome else self.outcome
        is_expected = exact and exact.error and len(outcome.outputs) >= len(exact.outputs)
        if outcome.error is not None and not is_expected:
            return Symptom("exception", error_text(outcome.error), raised=outcome.error)
        for name, value in outcome.losses.items():
            if not math.isfinite(value) and (not exact or math.isfinite(exact.losses.get(name, 0))):
                text = f"{'the' if name == 'loss' else 'the term'} {name} is {value}"
                return Symptom("loss_not_finite", text, maker=outcome.makers[name])
        for name, size in gradient_norms.items():
            if not math.isfinite(size):
                text = f"the gradient of {name} is not finite"
                return Symptom("gradient_not_finite", text, maker=outcome.makers[name])
        for name, output in outcome.outputs.items():
            if exact and not output.is_finite and exact.outputs.get(name, output).is_finite:
                return Symptom("output_not_finite", f"{name} is not finite", maker=output.maker)
        return None

    def _samples_for(self, symptom: Symptom) -> int:
        """Return how many samples of the noise it takes to believe a symptom."""
        if symptom.kind != "inaccurate":
            return 0
        if symptom.quantity[0] not in ("gradient", "input"):
            return 2 if symptom.error > 0.9 else _MOST_SAMPLES
        return 1 if symptom.error > _BEYOND_DOUBT * self.tolerance(symptom.quantity) else 2

    def worst_symptom(self, comparison: Comparison) -> Symptom | None:
        """Return a pass's worst symptom, by the noise that has been measured so far."""
        if comparison.fatal:
            return comparison.fatal
        errors = comparison.errors
        suspects = [x for x in errors if self._is_meaningful(x, comparison)]
        for quantity in suspects:
            if quantity[0] == "parameter" and quantity[1] not in comparison.gradient_norms:
                return Symptom("lost", f"{quantity[1]} gets no gradient", quantity, 1.0)
        excess = {x: errors[x] / self.tolerance(x) for x in suspects}
        too_large = [x for x in excess if excess[x] > 1]
        if not too_large:
            return None
        # The whole gradient and the first damaged input are steadier guides than one parameter.
        steady = (x for x in too_large if x[0] in ("gradient", "input"))
        worst = next(steady, max(too_large, key=excess.__getitem__))
        name, output = _WORDS[worst[0]].format(worst[1]), self.outcome.outputs.get(worst[1])
        if worst[0] == "output" and output and output.is_discrete:
            text = f"{name} differs from fp32's in {errors[worst]:.0%} of its entries"
        else:
            text = (
                f"{name} is off by {errors[worst]:.0%}, where ordinary rounding explains "
                f"{self.floor(worst):.1%}"
            )
        return Symptom("inaccurate", text, worst, errors[worst])

    def _is_meaningful(self, quantity: Quantity, comparison: Comparison) -> bool:
        """Return whether an error in this quantity would say anything about the model."""
        kind, name = quantity
        if kind == "input":  # noise builds up with depth, so these tell where gradients do not
            return bool(self._norms.get(f"{name}.weight")) and self.is_noisy
        if kind == "output":
            return not self.is_mere_noise(name)
        if kind != "parameter":
            return True
        if not self.subject.judges_each_weight:
            return False
        size, count = self._norms[name], self.outcome.gradients[name].numel()
        own = comparison.gradient_norms.get(name, 0.0)
        is_steady = self.floor(quantity) <= _MERE_NOISE
        return is_steady and is_a_real_gradient(size, own, self._typical_element * math.sqrt(count))

    def is_mere_noise(self, name: str) -> bool:
        """Return whether an output is truly 0, like the mean of normalised values."""
        output = self.outcome.outputs[name]
        if output.is_discrete or not len(output.sample):
            return False
        size = float(output.sample.abs().max())
        if not size or self.floor(("output", name)) > _MERE_NOISE:
            return True
        total = output.maker
        if total is None or total.op not in ("mean", "sum"):
            return False
        return any(size < _CANCELLED * self.ranges.peaks.get(x.site, 0.0) for x in total.makers())

    def _require_repeatable(self) -> None:
        """If the noise is large, make sure that it does not come from a changing batch."""
        floor = self.floor(WHOLE_GRADIENT)
        first_layer = next(iter(self.outcome.layer_inputs), None)
        has_same_input = first_layer is not None and self.floor(("input", first_layer)) < 0.01
        if floor < (_BLIND if has_same_input else LEAST_TOLERANCE["gradient"]):
            return
        again = self.compare(self._run(self.choices.follower(always=True)))
        if not again.errors[WHOLE_GRADIENT] < floor / 4:
            raise UserError(
                "Two fp32 calls of loss_fn give different gradients. It must use the same batch "
                "each time; random numbers from the global generators are fine."
            )


def is_a_real_gradient(size: float, size_in_half: float, typical_size: float) -> bool:
    """Return false for a gradient that is truly 0: noise in fp32, and larger noise in half."""
    return size > 0 and (size > _NEGLIGIBLE * typical_size or size_in_half < 2 * size)


def _refuse_higher_order_op(error: Exception) -> None:
    """Raise a short error if this one comes from an op that takes functions, like `torch.cond`."""
    frames = traceback.extract_tb(error.__traceback__)
    if any("_higher_order_ops" in frame.filename for frame in frames):
        raise UserError(
            "diagnose cannot follow torch.cond, torch.while_loop or a similar op that takes "
            f"functions ({error_text(error)}). Use plain Python in its place while you diagnose."
        ) from None
