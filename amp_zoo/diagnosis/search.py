"""Find every cause of a symptom, one at a time, by getting each one out of the way."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

from amp_zoo.diagnosis.locate import Damage, locate
from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.siblings import are_siblings, has_same_class
from amp_zoo.diagnosis.trials import USUAL_EXPONENT, Trial, Trials
from amp_zoo.probe.calls import Call, Value, is_inside

Name = TypeVar("Name", bound=str | None)

CLOSING_PASSES = 4  # set aside for the cure, its check and the evaluation
_MOST_ROUNDS = 100
_MOST_FEEDERS = 6
_HIGHER_SCALE = 4  # in powers of two


@dataclasses.dataclass
class Cause:
    """One fault: its first damage, and the same damage wherever the values next meet half."""

    damages: list[Damage]
    # All modules that run the faulty line, once it has done its damage in a second one.
    copies: list[str] = dataclasses.field(default_factory=list)

    @property
    def module(self) -> str | None:
        """The innermost module that contains all the damages, or the one with the running sum."""
        if self.damages[0].accumulates:
            return self.damages[0].module
        paths = [(damage.module or "").split(".") for damage in self.damages]
        shared = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
        return ".".join(words[0] for words in shared) or self.damages[0].module


class Search:
    """A search for causes. Its attributes hold what is known, also if it is stopped."""

    def __init__(self, trials: Trials, first: Trial) -> None:
        self.trials = trials
        self.causes: list[Cause] = []
        self.trial = self._first = first  # the latest, with the known causes out of the way
        self.upstream_layers: dict[str | None, list[str]] = {}  # for each damaged module
        self.is_complete = True  # false if hidden causes were not looked for
        self._flops = [(x.module, x.flops) for x in trials.reference.outcome.trace.calls if x.flops]

    def run(self) -> None:
        for _ in range(_MOST_ROUNDS):
            if self.trial.symptom is None:
                break
            self.trials.budget.activity = f"finding out why {self.trial.symptom.text}"
            damage = self._root_of(locate(self.trials, self.trial))
            if (without := self._without_all_copies(damage)) is not None:
                self.trial = without
                continue
            self._add(damage)
            if (without := self._without(damage)) is None:
                return
            self.trial = without
        if self.trial.symptom is None:
            self.trials.budget.activity = "checking that the causes are all needed, and all found"
            self._drop_needless()
            self._add_hidden()

    def cost(self, keep: Sequence[str]) -> int:
        """Return the FLOPs that an fp32 set takes out of half."""
        return sum(flops for name, flops in self._flops if any(is_inside(name, x) for x in keep))

    def pruned(
        self, trial: Trial, names: Iterable[str | None], at_any_cost: Container[str | None] = ()
    ) -> Trial:
        """Return the trial without those of `names` that it is healthy without.

        Once passes are short, only those in `at_any_cost` are tried.
        """
        for name in names:
            if name not in at_any_cost and not self.trials.budget.affords(1 + CLOSING_PASSES):
                continue
            keep, widened = (minus(x, [name]) for x in (trial.setup.keep, trial.setup.widened))
            without = self.trials.examine(trial.setup.with_(keep=keep, widened=widened))
            trial = trial if without.symptom else without
        return trial

    def _add(self, damage: Damage) -> None:
        same = [x for x in self.causes if damage.module in [d.module for d in x.damages]]
        if not same and self.causes and _is_same_fault(damage, self.causes[-1]):
            self.causes[-1].damages.append(damage)
        elif not same or (damage.module is None and _place(damage) != _place(same[-1].damages[0])):
            self.causes.append(Cause([damage]))

    def _without_all_copies(self, damage: Damage) -> Trial | None:
        """If a known faulty line shows again in another layer, get it out of the way in all layers.

        Layers that overflow are named one by one for as long as passes are left, as few of them do.
        """
        copies = self._copies_of(damage)
        known = [
            x for x in self.causes if not x.copies and _is_repeat(damage, x.damages[0], copies)
        ]
        if not known or (damage.kind == "overflow" and self.trials.budget.affords(8)):
            return None
        known[0].copies = copies
        setup = self.trial.setup
        if damage.calls and self._holds_layers(copies[0]):
            return self.trials.examine(setup.with_(widened=_union(setup.widened, copies)))
        return self.trials.examine(setup.with_(keep=_union(setup.keep, copies)))

    def _copies_of(self, damage: Damage) -> list[str]:
        """Return the modules of the damaged one's class that run the same line."""
        if damage.module is None:
            return []
        modules, trace = self.trials.subject.modules, self.trials.reference.outcome.trace
        # A layer's line is in its parent, and a Sequential calls all its layers from one line.
        is_alike = are_siblings if self._is_layer(damage.module) else has_same_class
        alike = [x for x in trace.output_dtypes if is_alike(modules, x, damage.module)]
        at_line = {call.module for call in trace.calls if call.line == damage.line}
        return [x for x in alike if x in at_line or not at_line]

    def _without(self, damage: Damage) -> Trial | None:
        """Get a damage out of the way, hiding as little else as possible. None if nothing does."""
        module, setup, examine = damage.module, self.trial.setup, self.trials.examine
        symptom = self.trial.symptom
        assert symptom is not None
        self.upstream_layers.setdefault(module, _upstream_layers(damage))
        is_kept = any(is_inside(module, x) for x in setup.keep)
        can_widen = bool(damage.calls) and module not in setup.widened
        if can_widen and (module is None or is_kept or self._holds_layers(module)):
            return examine(setup.with_(widened=(*setup.widened, module)))
        if module is None or (self._holds_layers(module) and not damage.function):
            for upstream_layers in itertools.accumulate([x] for x in self.upstream_layers[module]):
                if module and self.cost(upstream_layers) >= self.cost([module]):
                    break
                if not (fed := examine(setup.with_(keep=(*setup.keep, *upstream_layers)))).shows(
                    symptom
                ):
                    return fed
        if module is None or is_kept:
            return None
        return examine(setup.with_(keep=(*setup.keep, module)))

    def _root_of(self, damage: Damage) -> Damage:
        """Blame an underflow in backward on the huge gradient that holds the loss scale down."""
        trial, trials = self.trial, self.trials
        if damage.kind != "underflow" or not damage.in_backward or not trials.scales_loss:
            return damage
        if (exponent := trial.highest_exponent()) >= USUAL_EXPONENT:
            return damage
        higher = trials.run(trial.setup.with_(exponent=exponent + 2), watches_ranges=True)
        if not higher.is_fatal:
            return damage
        limiter = locate(trials, dataclasses.replace(higher, symptom=higher.comparison.fatal))
        widened = (*trial.setup.widened, limiter.module)
        freed = trial.setup.with_(widened=widened, exponent=exponent + 1 + _HIGHER_SCALE)
        if limiter.module in trial.setup.widened or trials.run(freed).is_fatal:
            return damage
        assert trial.symptom is not None
        effect = f"That holds the scale so low that {trial.symptom.text}."
        kind = "overflow" if limiter.in_backward else limiter.kind
        return dataclasses.replace(limiter, kind=kind, effect=effect)

    def _drop_needless(self) -> None:
        """Drop the causes that later ones have made needless. Upstream modules go first."""
        damages = [x for cause in self.causes for x in cause.damages]
        places = {x.module: len(x.earlier) for x in damages}
        setup = self.trial.setup
        chosen = [*setup.keep, *setup.widened]
        # Before the last one was added the symptom still showed, so that one is needed.
        needed = [x.module for x in damages if x.is_certain or x.accumulates or not x.calls]
        needed += [name for cause in self.causes for name in cause.copies]
        doubtful = minus(dict.fromkeys(chosen), [*needed, damages[-1].module])
        if len(chosen) > 1:
            # Where many roundings add up, a bisection can end on a harmless layer that happens to
            # tip the error over the tolerance. So such a layer is never reported untried.
            rounding = {x.module for x in damages if x.kind == "rounding" and x.module}
            layers = {name for name in rounding if self._is_layer(name)}
            in_order = sorted(doubtful, key=lambda x: places.get(x, 0))
            self.trial = self.pruned(self.trial, in_order, at_any_cost=layers)
        dropped = set(chosen) - {*self.trial.setup.keep, *self.trial.setup.widened}
        left = [
            Cause([x for x in cause.damages if x.module not in dropped], cause.copies)
            for cause in self.causes
        ]
        self.causes = [cause for cause in left if cause.damages] or self.causes

    def _add_hidden(self) -> None:
        """Find the faults that kept modules' fp32 outputs hide, by making those half again."""
        dtypes, setup = self._first.outcome.trace.output_dtypes, self.trial.setup
        damages = [x for cause in self.causes for x in cause.damages]
        known = {x.module for x in damages} | {x for cause in self.causes for x in cause.copies}
        # An output that overflowed, or was rounded too much, cannot be made half again.
        outputs_too_delicate = {x for x in known if x and self._is_layer(x)}
        for _ in range(_MOST_ROUNDS):
            names = [x for x in setup.keep if x in known - outputs_too_delicate]
            recast = tuple((name, tuple(dtypes.get(name, ()))) for name in names)
            if not any(self.trials.dtype in before for _, before in recast):
                break
            if not self.trials.budget.affords(1 + CLOSING_PASSES):
                self.is_complete = False
                break
            trial = self.trials.examine(setup.with_(recast=recast))
            if trial.symptom is None:
                break
            if not trial.symptom.is_fatal and not self.trials.budget.affords(6 + CLOSING_PASSES):
                self.is_complete = False
                break
            damage = locate(self.trials, trial)
            if not damage.calls or not damage.module or damage.module in known:
                break
            if damage.in_backward or any(is_inside(damage.module, x) for x in setup.keep):
                break
            if damage.kind == "rounding" and _descends(damage.calls, known, set(), lambda _: True):
                break  # values that were too delicate for half before still are
            self.causes.append(Cause([damage]))
            known.add(damage.module)
            setup = setup.with_(keep=(*setup.keep, damage.module))

    def _holds_layers(self, module: str) -> bool:
        return any(name != module and is_inside(name, module) for name, _ in self._flops)

    def _is_layer(self, module: str) -> bool:
        return isinstance(self.trials.subject.modules[module], LAYERS)


def _is_repeat(damage: Damage, first: Damage, copies: Sequence[str]) -> bool:
    """Return whether two damages are the same line of code, in two copies of a module."""
    lines = [(x.line.file, x.line.number) if x.line else None for x in (damage, first)]
    is_same_code = damage.kind == first.kind and lines[0] == lines[1]
    return is_same_code and first.module != damage.module and first.module in copies


def _union(names: Iterable[Name], others: Iterable[Name]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys([*names, *others]))


def _place(damage: Damage) -> str:
    return str(damage.caller or damage.line)


def _upstream_layers(damage: Damage) -> list[str]:
    """Return the last layers to run before a damage, the latest first."""
    layers = (x.module for x in reversed(damage.earlier) if x.flops and x.makes_half)
    around = damage.module
    return list(dict.fromkeys(x for x in layers if x and not is_inside(around, x)))[:_MOST_FEEDERS]


def _is_same_fault(damage: Damage, cause: Cause) -> bool:
    """Return whether this is the previous fault, showing at the next cast to half."""
    last = cause.damages[-1]
    if damage.kind != last.kind:
        return False
    if not damage.calls or not last.calls:  # autocast's own cache loses many layers' gradients
        is_cached = damage.op == last.op and damage.op not in ("to", "forward")
        return damage.kind == "lost_gradient" and is_cached
    if cause.damages[0].accumulates and len(damage.calls) >= len(cause.damages[0].calls) / 2:
        return True  # the same loop, which also sums its layers' gradients in half
    if damage.in_backward != last.in_backward:
        return False
    modules = {x.module for x in cause.damages}
    if damage.in_backward:
        is_passed_on = _descends(damage.calls, modules, set(), lambda maker: maker.in_backward)
        return damage.kind != "nan_gradient" and is_passed_on
    read = {x for call in damage.earlier[:-1] if call.module in modules for x in call.inputs}
    return damage.calls[0].is_cast and _descends(
        damage.calls, modules, read, lambda maker: maker.is_cast or not maker.makes_half
    )


def _descends(
    calls: Sequence[Call],
    modules: set[str | None],
    read: set[Value],
    passes: Callable[[Call], bool],
) -> bool:
    """Return whether the calls take what `modules` made, or a value in `read`.

    The data flow is followed only through the calls for which `passes` is true.
    """
    waiting, seen = [value for call in calls for value in call.inputs], set()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        maker = value.maker
        is_same_way = maker is not None and maker.in_backward == calls[0].in_backward
        if value in read or (maker and is_same_way and maker.module in modules):
            return True
        waiting += maker.inputs if maker and passes(maker) else ()
    return False


def minus(names: Iterable[Name], removed: Sequence[str | None]) -> tuple[Name, ...]:
    return tuple(name for name in names if name not in removed)
