"""Half passes under a given cure, at the loss scale that the scaler would settle on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amp_zoo.diagnosis.measure import Reference, Symptom, fatal_symptom
from amp_zoo.diagnosis.subject import Outcome
from amp_zoo.diagnosis.trace import Call, is_inside
from amp_zoo.diagnosis.widening import Widening
from amp_zoo.precision.tensors import map_tensors

# Of the loss scale: where GradScaler starts, and the range in which it is searched.
USUAL_EXPONENT, _LOWEST_EXPONENT, _HIGHEST_EXPONENT = 16, -14, 48


@dataclasses.dataclass(frozen=True)
class Setup:
    keep: tuple[str, ...] = ()  # the fp32 set
    spared: tuple[str | None, ...] = ()  # modules whose own ops are widened; None is loss_fn
    rounded: tuple[tuple[str, tuple[torch.dtype, ...]], ...] = ()  # the dtypes given to outputs
    exponent: int = 0
    follows: bool = True  # takes fp32's side of near ties

    def with_(self, **changes: Any) -> "Setup":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Trial:
    setup: Setup
    outcome: Outcome
    symptom: Symptom | None


class Trials:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.subject, self.dtype = reference, reference.subject, reference.dtype
        self.scales_loss = self.dtype == torch.float16
        self.start = Setup(exponent=USUAL_EXPONENT if self.scales_loss else 0)

    def run(
        self,
        setup: Setup,
        wide_from: float = math.inf,
        prepare: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> Outcome:
        """One pass. The ops from number `wide_from` on, in both directions, are widened."""

        def is_wide(call: Call) -> bool:
            return call.index >= wide_from or call.module in setup.spared

        def prepare_all() -> None:
            prepare()
            for name, dtypes in setup.rounded:
                if any(name != x and is_inside(name, x) for x in setup.keep):
                    continue  # its caller runs in fp32 too
                hook = functools.partial(self._round_outputs, dtypes)
                self.subject.modules[name].register_forward_hook(hook)

        follower = self.reference.choices.follower() if setup.follows else _plainly
        handler = Widening(follower, is_wide, **options)
        return self.subject.run(handler, self.dtype, setup.keep, 2.0**setup.exponent, prepare_all)

    def _round_outputs(self, dtypes: Sequence[torch.dtype], _: Any, args: Any, output: Any) -> Any:
        wanted = iter(dtypes)
        return map_tensors(
            lambda x: x.to(self.dtype) if next(wanted, 0) == self.dtype else x, output
        )

    def examine(self, setup: Setup) -> Trial:
        followed = self._settled(setup.with_(follows=True))
        if followed.symptom and not followed.symptom.is_fatal:
            return followed
        # Following fp32's choices must neither cause a NaN nor hide one.
        free = self._trial(followed.setup.with_(follows=False), fatal_symptom)
        if _overflows(free) and self.scales_loss and free.setup.exponent > _LOWEST_EXPONENT:
            free = self._trial(free.setup.with_(exponent=_LOWEST_EXPONENT), fatal_symptom)
        if followed.symptom:
            return followed if free.symptom else self._settled(setup.with_(follows=False))
        return free if free.symptom else followed

    def shows(self, symptom: Symptom, outcome: Outcome) -> bool:
        """Whether a pass has this very symptom, at no less than half its strength."""
        fatal = fatal_symptom(outcome)
        if symptom.is_fatal:
            same_type = symptom.kind != "exception" or (
                fatal and fatal.text[:40] == symptom.text[:40]
            )
            return fatal is not None and fatal.kind == symptom.kind and bool(same_type)
        if symptom.kind == "lost":
            return symptom.quantity[1] not in outcome.gradients
        return (
            bool(fatal)
            or self.reference.errors(outcome).get(symptom.quantity, math.inf) > symptom.error / 2
        )

    def _trial(
        self, setup: Setup, judge: Callable[[Outcome], Symptom | None] | None = None
    ) -> Trial:
        outcome = self.run(setup)
        return Trial(setup, outcome, (judge or self.reference.symptom)(outcome))

    def _settled(self, setup: Setup) -> Trial:
        """Unless this scale will do, find the highest at which the gradients are finite."""
        best = self._trial(setup)
        symptom = best.symptom
        if not (self.scales_loss and symptom):
            return best
        if _overflows(best):
            too_high, best = setup.exponent, self._trial(setup.with_(exponent=_LOWEST_EXPONENT))
            if _overflows(best):
                return best
        elif symptom.kind == "inaccurate" and symptom.quantity[0] in ("gradient", "parameter"):
            too_high = _HIGHEST_EXPONENT + 1
        else:
            return best
        while too_high - best.setup.exponent > 1:
            middle = (too_high + best.setup.exponent) // 2
            trial = self._trial(setup.with_(exponent=middle))
            too_high, best = (middle, best) if _overflows(trial) else (too_high, trial)
        return best


def _overflows(trial: Trial) -> bool:
    return trial.symptom is not None and trial.symptom.kind == "gradient_not_finite"


def _plainly(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)
