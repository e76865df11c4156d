"""Find every cause, one at a time, and then the smallest fp32 set that cures them all."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from amp_zoo.diagnosis.locate import Damage, locate
from amp_zoo.diagnosis.measure import fatal_symptom
from amp_zoo.diagnosis.trace import Call, Value, is_inside
from amp_zoo.diagnosis.trials import USUAL_EXPONENT, Setup, Trial, Trials

Name = TypeVar("Name", bound=str | None)

_MOST_ROUNDS = 100
_MOST_FEEDERS = 6
_HIGHER_SCALE = 4  # in powers of two


@dataclasses.dataclass
class Cause:
    """Its first damage, and the same again wherever the values go once that is spared."""

    damages: list[Damage]

    @property
    def module(self) -> str | None:
        paths = [(damage.module or "").split(".") for damage in self.damages]
        shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
        return ".".join(words[0] for words in shared) or self.damages[0].module


class Search:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._flops = [(x.module, x.flops) for x in trials.reference.outcome.trace.calls if x.flops]
        self._feeders: dict[str | None, list[str]] = {}

    def causes(self, trial: Trial) -> tuple[list[Cause], Trial]:
        """Return them, with the trial in which all that could be are out of the way."""
        causes: list[Cause] = []
        for _ in range(_MOST_ROUNDS):
            if trial.symptom is None:
                break
            damage = self._root_of(locate(self._trials, trial), trial)
            same = [x for x in causes if damage.module in [d.module for d in x.damages]]
            if not same and causes and _is_sequel(damage, causes[-1]):
                causes[-1].damages.append(damage)
            elif not same or (damage.module is None and damage.line != same[-1].damages[0].line):
                causes.append(Cause([damage]))
            if (spared := self._without(damage, trial)) is None:
                return causes, trial
            trial = spared
        return self._needed(causes, trial) if trial.symptom is None else (causes, trial)

    def hidden(self, causes: list[Cause], first: Trial, cured: Trial) -> list[Cause]:
        """Faults that only the fp32 outputs of kept modules hide. Make those outputs half again."""
        exits, setup = first.outcome.trace.exits, cured.setup
        found: list[Cause] = []
        known = {x.module for cause in causes for x in cause.damages}
        while cured.symptom is None and len(found) < _MOST_ROUNDS:
            rounded = tuple((x, tuple(exits.get(x, ()))) for x in setup.keep if x in known)
            if not any(self._trials.dtype in dtypes for _, dtypes in rounded):
                break
            trial = self._trials.examine(setup.with_(rounded=rounded))
            damage = locate(self._trials, trial) if trial.symptom else None
            if not damage or not damage.call or not damage.module or damage.module in known:
                break
            if damage.call.in_backward or any(is_inside(damage.module, x) for x in setup.keep):
                break
            if damage.kind == "rounding" and _descends(damage.call, known, set(), lambda _: True):
                break  # values that were too delicate for half before still are
            found.append(Cause([damage]))
            known.add(damage.module)
            setup = setup.with_(keep=(*setup.keep, damage.module))
        return found

    def cure(self, trial: Trial) -> Trial:
        """Put real fp32 sets in the place of widening, and return the trial that checks them."""
        for module in trial.setup.spared if trial.symptom is None else ():
            rest = trial.setup.with_(spared=_minus(trial.setup.spared, [module]))
            trial = self._cheapest_cure(module, rest) or trial
        keep = trial.setup.keep
        outermost = [x for x in keep if not any(x != y and is_inside(x, y) for y in keep)]
        exponent = min(trial.setup.exponent, USUAL_EXPONENT)  # a higher one must prove needed
        final = trial.setup.with_(
            keep=tuple(dict.fromkeys(outermost)), spared=(), exponent=exponent
        )
        return trial if final == trial.setup else self._trials.examine(final)

    def _without(self, damage: Damage, trial: Trial) -> Trial | None:
        """Get a damage out of the way, hiding as little else as possible. None if nothing does."""
        module, setup, examine = damage.module, trial.setup, self._trials.examine
        self._feeders.setdefault(module, _feeders(damage))
        is_kept = any(is_inside(module, x) for x in setup.keep)
        can_widen = damage.call is not None and module not in setup.spared
        if can_widen and (module is None or is_kept or self._holds_layers(module)):
            return examine(setup.with_(spared=(*setup.spared, module)))
        if module is None or self._holds_layers(module):
            assert trial.symptom is not None
            for feeders in itertools.accumulate([x] for x in self._feeders[module]):
                if module and self._cost(feeders) >= self._cost([module]):
                    break
                fed = setup.with_(keep=(*setup.keep, *feeders))
                if not self._trials.shows(trial.symptom, self._trials.run(fed)):
                    return examine(fed)
        return (
            None if module is None or is_kept else examine(setup.with_(keep=(*setup.keep, module)))
        )

    def _root_of(self, damage: Damage, trial: Trial) -> Damage:
        """Gradients may underflow only because a huge one elsewhere holds the loss scale down."""
        setup, trials = trial.setup, self._trials
        if not _is_backward_underflow(damage) or setup.exponent >= USUAL_EXPONENT:
            return damage
        higher = setup.with_(exponent=setup.exponent + 1)
        outcome = trials.run(higher)
        if (symptom := trials.reference.symptom(outcome)) is None or not symptom.is_fatal:
            return damage
        limiter = locate(trials, Trial(higher, outcome, symptom))
        freed = setup.with_(
            spared=(*setup.spared, limiter.module), exponent=setup.exponent + _HIGHER_SCALE
        )
        assert trial.symptom is not None
        if limiter.module in setup.spared or fatal_symptom(trials.run(freed)):
            return damage
        cause = limiter.detail.rpartition(" So ")[0]
        detail = f"{cause} That holds the scale so low that {trial.symptom.text}."
        kind = "overflow" if limiter.call and limiter.call.in_backward else limiter.kind
        return dataclasses.replace(limiter, kind=kind, detail=detail)

    def _needed(self, causes: list[Cause], trial: Trial) -> tuple[list[Cause], Trial]:
        """Drop what later finds have made needless. Upstream modules go first."""
        places = {x.module: len(x.earlier) for cause in causes for x in cause.damages}
        chosen = sorted({*trial.setup.keep, *trial.setup.spared}, key=lambda x: places.get(x, 0))
        trial = self._pruned(trial, chosen) if len(chosen) > 1 else trial
        dropped = set(chosen) - {*trial.setup.keep, *trial.setup.spared}
        left = [[x for x in cause.damages if x.module not in dropped] for cause in causes]
        return [Cause(damages) for damages in left if damages] or causes, trial

    def _pruned(self, trial: Trial, names: Iterable[str | None]) -> Trial:
        for name in names:
            keep, spared = (_minus(x, [name]) for x in (trial.setup.keep, trial.setup.spared))
            without = self._trials.examine(trial.setup.with_(keep=keep, spared=spared))
            trial = trial if without.symptom else without
        return trial

    def _cheapest_cure(self, module: str | None, rest: Setup) -> Trial | None:
        """The layers that feed a module's own code are often far cheaper than the whole module."""
        examine, feeders = self._trials.examine, _minus(self._feeders[module], rest.keep)
        fed = examine(rest.with_(keep=(*rest.keep, *feeders))) if feeders else None
        cures = [self._pruned(fed, feeders[::-1])] if fed and fed.symptom is None else []
        if module is not None or len(self._trials.subject.modules) == 1:
            whole = examine(rest.with_(keep=(*rest.keep, module or "")))
            cures = [whole] * (whole.symptom is None) + cures
        return min(cures, key=lambda x: self._cost(x.setup.keep), default=None)

    def _cost(self, keep: Sequence[str]) -> int:
        return sum(flops for name, flops in self._flops if any(is_inside(name, x) for x in keep))

    def _holds_layers(self, module: str) -> bool:
        return any(name != module and is_inside(name, module) for name, _ in self._flops)


def _feeders(damage: Damage) -> list[str]:
    """The last layers to run before it, the latest first."""
    layers = (x.module for x in reversed(damage.earlier) if x.flops and x.makes_half)
    around = damage.module
    return list(dict.fromkeys(x for x in layers if x and not is_inside(around, x)))[:_MOST_FEEDERS]


def _is_sequel(damage: Damage, cause: Cause) -> bool:
    """Whether the values that the cause no longer damages have only met half again."""
    last, call = cause.damages[-1], damage.call
    if damage.kind != last.kind:
        return False
    if call is None or last.call is None:  # autocast's own cache loses many layers' gradients
        is_cached = damage.op == last.op and damage.op not in ("to", "forward")
        return damage.kind == "lost_gradient" and is_cached
    if call.in_backward != last.call.in_backward or (
        damage.kind == "nan_gradient" and call.in_backward
    ):
        return False
    modules = {x.module for x in cause.damages}
    if call.in_backward:
        return _descends(call, modules, set(), lambda maker: maker.in_backward)
    read = {
        x for earlier in damage.earlier[:-1] if earlier.module in modules for x in earlier.inputs
    }
    return call.is_cast and _descends(call, modules, read, lambda x: x.is_cast or not x.makes_half)


def _descends(
    call: Call, modules: set[str | None], read: set[Value], passes: Callable[[Call], bool]
) -> bool:
    """Whether the call takes what `modules` made, or a value in `read`, through calls that pass."""
    waiting, seen = list(call.inputs), set()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        maker = value.maker
        is_same_way = maker is not None and maker.in_backward == call.in_backward
        if value in read or (maker and is_same_way and maker.module in modules):
            return True
        waiting += maker.inputs if maker and passes(maker) else ()
    return False


def _is_backward_underflow(damage: Damage) -> bool:
    return damage.kind == "underflow" and damage.call is not None and damage.call.in_backward


def _minus(names: Iterable[Name], removed: Sequence[str | None]) -> tuple[Name, ...]:
    return tuple(name for name in names if name not in removed)
