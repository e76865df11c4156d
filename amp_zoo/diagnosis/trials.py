"""Run half passes under a given setup, at the loss scale that a scaler would settle on."""

import dataclasses
import glob
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from amp_zoo.diagnosis.measure import Comparison, Reference, Symptom
from amp_zoo.diagnosis.ranges import Ranges
from amp_zoo.diagnosis.subject import Outcome
from amp_zoo.diagnosis.trace import Trace
from amp_zoo.diagnosis.widening import Widening
from amp_zoo.precision.tensors import map_tensors
from amp_zoo.probe.calls import Call, Site, is_inside

# Of the loss scale: where GradScaler starts, and the range in which it is searched.
USUAL_EXPONENT, LOWEST_EXPONENT, _HIGHEST_EXPONENT = 16, -14, 48
_SAFE_PEAK = 0.8 * torch.finfo(torch.float16).max
_LARGE_STEP = 20  # in powers of two; fp16 spans 40 of them


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a half pass is run."""

    keep: tuple[str, ...] = ()  # the names of the modules in the fp32 set
    widened: tuple[str | None, ...] = ()  # modules whose own ops are widened; None is loss_fn
    recast: tuple[tuple[str, tuple[torch.dtype, ...]], ...] = ()  # dtypes forced on outputs
    exponent: int = 0  # of the loss scale
    follows: bool = True  # takes fp32's side of near ties

    def with_(self, **changes: Any) -> "Setup":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One half pass, compared with the reference."""

    setup: Setup
    outcome: Outcome
    comparison: Comparison
    ranges: Ranges | None
    was_overruled: bool  # following fp32 changed a choice, so a NaN may be our own doing
    symptom: Symptom | None = None  # set by `Trials.examine`

    @property
    def is_fatal(self) -> bool:
        return self.comparison.fatal is not None

    @property
    def has_infinite_gradient(self) -> bool:
        return getattr(self.comparison.fatal, "kind", None) == "gradient_not_finite"

    def shows(self, symptom: Symptom) -> bool:
        """Return whether this pass has that very symptom, at no less than half its strength."""
        fatal = self.comparison.fatal
        if symptom.kind == "exception":
            return fatal is not None and _is_same_error(fatal.raised, symptom.raised)
        if symptom.is_fatal:
            return fatal is not None and fatal.kind == symptom.kind
        if symptom.kind == "lost":
            return symptom.quantity[1] not in self.comparison.gradient_norms
        error = self.comparison.errors.get(symptom.quantity, math.inf)
        return fatal is not None or error > symptom.error / 2

    def highest_exponent(self) -> int:
        """Return the exponent of the highest loss scale at which no gradient would overflow."""
        assert self.ranges is not None
        return _highest_exponent(self.ranges.scaled_peak, self.setup.exponent)


class Trials:
    """Runs the half passes for one reference and dtype."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.subject, self.dtype = reference, reference.subject, reference.dtype
        self.budget = self.subject.budget
        self.scales_loss = self.dtype == torch.float16 and not self.subject.is_evaluating
        # No gradient of the reference would overflow at this scale, even if all of them were half.
        self._safe_exponent = _highest_exponent(reference.ranges.scaled_peak, 0)
        exponent = min(self._safe_exponent, USUAL_EXPONENT) if self.scales_loss else 0
        self.start = Setup(exponent=exponent)
        self.exact_samples: dict[Site, Any] | None = None  # of a pass with every op widened
        self._examined: dict[Setup, Trial] = {}
        self._raised_in_vain: set[Any] = set()

    def examine(self, setup: Setup, prepare: Callable[[Trace], None] | None = None) -> Trial:
        """Return the trial of a setup, with its symptom, at a loss scale that suits it."""
        if setup in self._examined:
            return self._examined[setup]
        trial = self._at_working_scale(setup, prepare)
        if setup.follows and trial.is_fatal and trial.was_overruled:
            free = self._at_working_scale(trial.setup.with_(follows=False))
            trial = trial if free.is_fatal else self._judged_freely(free)
        elif not setup.follows and not trial.is_fatal:
            followed = self._at_working_scale(trial.setup.with_(follows=True))
            trial = self._judged_freely(trial) if followed.is_fatal else followed
        self._examined[setup] = self._examined[trial.setup] = trial
        return trial

    def run(
        self,
        setup: Setup,
        half_sites: Collection[Site] | None = None,
        prepare: Callable[[Trace], None] | None = None,
        watches_ranges: bool = False,
        **options: Any,
    ) -> Trial:
        """Run one pass. With `half_sites`, every op at another site is widened."""

        def is_wide(call: Call) -> bool:
            is_outside = half_sites is not None and call.site not in half_sites
            return is_outside or call.module in setup.widened

        follower = self.reference.choices.follower(random_only=not setup.follows)
        widening = Widening(follower, is_wide, **options)
        ranges = None

        def prepare_all(trace: Trace) -> None:
            nonlocal ranges
            ranges = Ranges(trace, widening) if watches_ranges else None
            if setup.recast:
                trace.after_module.append(self._recaster(setup))
            if prepare:
                prepare(trace)

        keep = list(map(glob.escape, setup.keep))
        outcome = self.subject.run(widening, self.dtype, keep, 2.0**setup.exponent, prepare_all)
        comparison = self.reference.compare(outcome)
        kinks_matter = getattr(comparison.fatal, "kind", None) == "gradient_not_finite"
        was_overruled = follower.changed_choices or (kinks_matter and follower.followed_kinks)
        return Trial(setup, outcome, comparison, ranges, was_overruled)

    def run_plainly(self, patterns: Collection[str], exponent: int) -> Comparison:
        """Run a pass as the user will: under autocast and an fp32 set, with no op intercepted."""
        outcome = self.subject.run(None, self.dtype, list(patterns), 2.0**exponent)
        return self.reference.compare(outcome)

    def _recaster(self, setup: Setup) -> Callable[[str | None, nn.Module, Any], Any]:
        """Return an observer that gives kept modules' outputs the dtypes that they had before."""
        recast = {
            name: dtypes
            for name, dtypes in setup.recast
            if not any(
                name != x and is_inside(name, x) for x in setup.keep
            )  # else its caller is fp32
        }

        def cast(name: str | None, module: nn.Module, output: Any) -> Any:
            if name not in recast:
                return None
            dtypes = iter(recast[name])
            return map_tensors(
                lambda x: x.to(self.dtype) if next(dtypes, None) == self.dtype else x, output
            )

        return cast

    def _at_working_scale(
        self, setup: Setup, prepare: Callable[[Trace], None] | None = None
    ) -> Trial:
        """Lower the loss scale until the gradients are finite, and raise it if they underflow."""
        trial = self.run(setup, prepare=prepare, watches_ranges=True)
        while self.scales_loss and self._may_be_scaled_too_high(trial):
            exponent = trial.setup.exponent
            lower = (
                self._safe_exponent if exponent > self._safe_exponent else exponent - _LARGE_STEP
            )
            trial = self.run(setup.with_(exponent=max(lower, LOWEST_EXPONENT)), watches_ranges=True)
        was_lowered = trial.setup.exponent < min(setup.exponent, self._safe_exponent)
        trial = trial if was_lowered and not trial.is_fatal else self._judged(trial)
        while (
            self.scales_loss and not trial.is_fatal and (was_lowered or self._may_underflow(trial))
        ):
            exponent = trial.highest_exponent()
            if was_lowered:
                exponent = min(exponent, setup.exponent - 1)
            if exponent <= trial.setup.exponent:
                break
            higher = self._judged(self.run(setup.with_(exponent=exponent), watches_ranges=True))
            if higher.is_fatal:
                break
            if not was_lowered and trial.symptom and _is_unchanged(trial, higher):
                self._raised_in_vain.add(trial.symptom.quantity)
                break
            trial, was_lowered = higher, False
        return self._judged(trial)

    def _may_be_scaled_too_high(self, trial: Trial) -> bool:
        """Return whether a gradient overflowed, as opposed to a NaN that any scale would have."""
        if not trial.has_infinite_gradient or trial.setup.exponent <= LOWEST_EXPONENT:
            return False
        assert trial.ranges is not None and trial.comparison.fatal is not None
        origins = trial.ranges.origins_of(trial.comparison.fatal.maker)
        if origins is None:
            return True
        # An op that writes in place cannot be computed again, so its overflow is among `others`.
        in_place = [x for x in origins.others if x.op.endswith("_")]
        return any(x.is_scaled for x in (*origins.overflows, *in_place))

    def _may_underflow(self, trial: Trial) -> bool:
        symptom = trial.symptom
        if symptom is None or symptom.kind != "inaccurate":
            return False
        is_gradient = symptom.quantity[0] in ("gradient", "parameter")
        return is_gradient and symptom.quantity not in self._raised_in_vain

    def _judged(self, trial: Trial) -> Trial:
        return dataclasses.replace(trial, symptom=self.reference.symptom(trial.comparison))

    def _judged_freely(self, trial: Trial) -> Trial:
        """Judge a pass that made its own choices, against noise in which choices flip too."""
        if trial.symptom and not self.reference.knows_free_noise:
            self.reference.measure_noise(follows=False)
        return self._judged(trial)


def _is_same_error(first: Exception | None, second: Exception | None) -> bool:
    """Compare two errors by how their messages begin, as the numbers in them may differ."""
    return first is not None and second is not None and str(first)[:30] == str(second)[:30]


def _is_unchanged(lower: Trial, higher: Trial) -> bool:
    """Return whether a higher loss scale left the symptom as it was, so that it is no underflow."""
    assert lower.symptom is not None and higher.ranges is not None
    error = higher.comparison.errors[lower.symptom.quantity]
    can_rise = higher.highest_exponent() > higher.setup.exponent
    return error > 0.9 * lower.symptom.error and not can_rise


def _highest_exponent(peak: float, exponent: int) -> int:
    """Return the highest exponent that fits fp16, given the largest gradient at `exponent`."""
    room = math.floor(math.log2(_SAFE_PEAK / peak)) if peak else _LARGE_STEP
    return max(LOWEST_EXPONENT, min(exponent + room, _HIGHEST_EXPONENT))
