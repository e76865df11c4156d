"""Guess from one pass which sites are to blame, so that the bisection tries those first.

A wrong guess costs a pass or two, and never changes the answer.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from amp_zoo.diagnosis.trials import Trial
from amp_zoo.diagnosis.values import MASKED
from amp_zoo.probe.calls import Call, Site

_SUSPECTED = 0.75  # the probability that the guess contains the culprit
_IN_BACKWARD = 0.1  # how likely a site in backward is to blame, beside one in forward
_DECAY = 0.6  # per half op between a suspect and the place where its damage shows
_FARTHEST = 12
_AMPLIFIES = 3  # an op whose result is this many times as far off as its inputs


def probabilities(sites: Sequence[Site], suspicion: Mapping[Site, float]) -> list[float]:
    """Return for each site the probability that it is the culprit."""
    base = [_IN_BACKWARD if site.in_backward else 1.0 for site in sites]
    guess = [suspicion.get(site, 0.0) for site in sites]
    base_total, guess_total = sum(base), sum(guess)
    weight = _SUSPECTED if guess_total else 0.0
    return [
        (1 - weight) * x / base_total + weight * y / (guess_total or 1)
        for x, y in zip(base, guess, strict=True)
    ]


def from_infinities(trial: Trial) -> dict[Site, float]:
    """Suspect the ops that overflowed, and those that led up to a 0 / 0 or the like."""
    assert trial.ranges is not None and trial.symptom is not None
    ranges = trial.ranges
    if origins := ranges.origins_of(trial.symptom.maker):
        overflows = [x for x in origins.overflows if not x.is_scaled]
        if not overflows:
            return _upstream(dict.fromkeys([*origins.others, *origins.overflows], 1.0))
    else:  # they did not last, but may have done damage, as when x / inf gives 0
        overflows = [x for x in ranges.overflows if not x.is_scaled]
    first = sorted(overflows, key=lambda call: call.index)
    sites = dict.fromkeys(call.site for call in first)
    return {site: _DECAY**rank for rank, site in enumerate(sites)}


def from_underflow(trial: Trial, dtype: torch.dtype) -> dict[Site, float]:
    """Suspect the gradients that are too small for half throughout, if a gradient is far off."""
    assert trial.ranges is not None and trial.symptom is not None
    if trial.symptom.quantity[0] != "parameter" or not 0.5 < trial.symptom.error <= 1:
        return {}
    peaks, tiny = trial.ranges.peaks, torch.finfo(dtype).tiny
    gradients = (x for x in trial.outcome.trace.calls if x.is_scaled and x.makes_half)
    sites = dict.fromkeys(x.site for x in gradients if peaks.get(x.site, tiny) < tiny)
    return {site: _DECAY**rank for rank, site in enumerate(sites)}


def from_amplification(trial: Trial, exact_samples: Mapping[Site, Any]) -> dict[Site, float]:
    """Suspect the ops that lead up to one whose result is much farther off than its inputs."""
    assert trial.ranges is not None
    errors = {
        site: _error(sample, exact_samples[site][1])
        for site, (_, sample) in trial.ranges.samples.items()
        if site in exact_samples and sample.shape == exact_samples[site][1].shape
    }
    least = torch.finfo(torch.bfloat16).eps / 4
    jumps: dict[Call, float] = {}
    for site, error in errors.items():
        call = trial.ranges.samples[site][0]
        before = max([least, *(errors.get(x.site, 0.0) for x in call.makers())])
        if error > _AMPLIFIES * before:
            jumps[call] = error - before
    forward = {call: jump for call, jump in jumps.items() if not call.in_backward}
    jumps = forward or jumps
    largest = sorted(jumps, key=jumps.__getitem__, reverse=True)[:4]
    return _upstream({call: jumps[call] for call in largest})


def _upstream(weights: Mapping[Call, float]) -> dict[Site, float]:
    """Spread each call's weight over the half ops that it depends on, the nearest getting most."""
    suspicion: dict[Site, float] = defaultdict(float)
    for start, weight in weights.items():
        for call, distance in _ancestors(start):
            suspicion[call.site] += weight * _DECAY**distance
    return suspicion


def _ancestors(start: Call) -> Iterable[tuple[Call, int]]:
    """Yield `start` and the calls behind it that make half, with the half ops between them."""
    waiting, seen = [(start, 0, 0)], {start}
    for call, distance, steps in waiting:
        if call.makes_half:
            yield call, distance
        if steps < _FARTHEST:
            new = [maker for maker in call.makers() if maker not in seen]
            seen.update(new)
            waiting += [(maker, distance + call.makes_half, steps + 1) for maker in new]


def _error(sample: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the relative error of a sample, from 0 to 1."""
    is_compared = exact.isfinite() & (exact > MASKED)
    sample, exact = sample.where(is_compared, 0), exact.where(is_compared, 0)
    gap, size = float((sample - exact).norm()), float(exact.norm())
    return 1.0 if not math.isfinite(gap) else min(gap / size, 1.0) if size else float(gap > 0)
