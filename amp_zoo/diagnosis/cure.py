"""Turn the causes into an fp32 set that is cheap, and that holds on other batches too."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from amp_zoo.diagnosis.search import CLOSING_PASSES, Search, minus
from amp_zoo.diagnosis.siblings import are_siblings, as_patterns
from amp_zoo.diagnosis.trials import Setup, Trial
from amp_zoo.probe.calls import is_inside

_NEAR_THE_LIMIT = 8  # a module whose values could not grow by this factor without overflowing


@dataclasses.dataclass(frozen=True)
class Cure:
    patterns: list[str]  # for keep_fp32
    trial: Trial  # a pass with them
    near_limit: list[str]  # modules that have not overflowed yet, and are kept as they soon may


def find_cure(search: Search, earlier: Cure | None = None) -> Cure:
    """Put real fp32 sets in the place of widening, and add the siblings that may soon overflow.

    The patterns of an `earlier` cure, which the search had in force, stay as they are.
    """
    trials, trial = search.trials, search.trial
    trials.budget.activity = "looking for the cheapest fp32 set"
    groups = [cause.copies for cause in search.causes if cause.copies]
    for module in trial.setup.widened if trial.symptom is None else ():
        if module in trial.setup.widened:
            group = next((x for x in groups if module in x), None)
            rest = trial.setup.with_(widened=minus(trial.setup.widened, group or [module]))
            if group:
                whole = trials.examine(rest.with_(keep=(*rest.keep, *group)))
                trial = trial if whole.symptom else whole
            else:
                trial = _cheapest_cure(search, module, rest) or trial
    names = _outermost(minus(trial.setup.keep, earlier.trial.setup.keep if earlier else ()))
    all_patterns: list[str] = []
    near_limit: list[str] = []
    for name in names:
        siblings = _siblings_near_the_limit(search, name)
        near_limit += [x for x in siblings if x not in names]
        copies = next((x for x in groups if name in x), [])
        all_patterns += as_patterns(trials.subject.modules, name, [*siblings, *copies])
    all_patterns = list(dict.fromkeys([*(earlier.patterns if earlier else ()), *all_patterns]))
    matched = [x for x in trials.subject.modules if any(fnmatchcase(x, y) for y in all_patterns)]
    keep = tuple(dict.fromkeys([*names, *matched]))
    if set(keep) != set(trial.setup.keep) or trial.setup.widened:
        trial = trials.examine(trial.setup.with_(keep=keep, widened=()))
    return Cure(all_patterns, trial, list(dict.fromkeys(near_limit)))


def _cheapest_cure(search: Search, module: str | None, rest: Setup) -> Trial | None:
    """Keep the module, or the layers that feed its own code, which are often far cheaper."""
    trials, upstream_layers = search.trials, minus(search.upstream_layers[module], rest.keep)
    if (
        len(upstream_layers) < len(search.upstream_layers[module])
        and not (fed := trials.examine(rest)).symptom
    ):
        return fed  # an upstream layer is kept already, for another cause
    whole = None
    if module is not None or len(trials.subject.modules) == 1:
        whole = trials.examine(rest.with_(keep=(*rest.keep, module or "")))
        whole = None if whole.symptom else whole
    if not upstream_layers or (whole and not trials.budget.affords(1 + CLOSING_PASSES)):
        return whole
    for count in sorted({1, len(upstream_layers)}):  # the nearest layer is usually the one
        keep = (*rest.keep, *upstream_layers[:count])
        if whole and count == 1 and search.cost(keep) >= search.cost(whole.setup.keep):
            break
        if whole and not trials.budget.affords(1 + CLOSING_PASSES):
            break
        if (fed := trials.examine(rest.with_(keep=keep))).symptom is None:
            fed = search.pruned(fed, upstream_layers[:count][::-1] if count > 1 else ())
            is_cheaper = not whole or search.cost(fed.setup.keep) < search.cost(whole.setup.keep)
            return fed if is_cheaper else whole
    return whole


def _outermost(names: Sequence[str]) -> list[str]:
    unique = list(dict.fromkeys(names))
    return [x for x in unique if not any(x != y and is_inside(x, y) for y in unique)]


def _siblings_near_the_limit(search: Search, name: str) -> list[str]:
    """Return the modules like `name` in which the op that overflowed comes near the limit."""
    reference, modules = search.trials.reference, search.trials.subject.modules
    limit = torch.finfo(reference.dtype).max / _NEAR_THE_LIMIT
    damages = [x for cause in search.causes for x in cause.damages if x.kind == "overflow"]
    # `name` is the damaged module, or a layer that is kept because it feeds one.
    fed = [x for x in damages if x.module == name] or [
        x for x in damages if name in search.upstream_layers.get(x.module, ())
    ]
    near = []
    for damage in fed:
        if damage.module is None or damage.in_backward or not damage.calls:
            continue
        call = damage.calls[0]
        for site, peak in reference.ranges.peaks.items():
            is_same_code = site.line == call.line or call.flops > 0
            if peak < limit or site.op != call.op or site.in_backward or not is_same_code:
                continue
            if site.module is not None and are_siblings(modules, site.module, damage.module):
                near.append(_counterpart(name, damage.module, site.module))
    siblings = [x for x in dict.fromkeys(near) if x in modules and are_siblings(modules, x, name)]
    return siblings if set(siblings) - {name} else []


def _counterpart(name: str, damaged: str, sibling: str) -> str:
    """Return the module that stands to `sibling` as `name` does to `damaged`."""
    own, theirs, target = damaged.split("."), sibling.split("."), name.split(".")
    while own and target[: len(own)] != own:
        own, theirs = own[:-1], theirs[:-1]
    return ".".join([*theirs, *target[len(own) :]])
