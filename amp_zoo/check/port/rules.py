"""Choose what listens to a run of the command, beside the rules that look for faults."""

import functools
from collections.abc import Callable
from typing import Any

from amp_zoo.check.port.curves import HandIn, LossCurves
from amp_zoo.check.port.forecast import Forecaster
from amp_zoo.check.port.plan import Planner
from amp_zoo.check.port.results import Trial
from amp_zoo.check.port.updates import Updates
from amp_zoo.check.rules.rule import Context, Rule


def rules_for(settings: dict[str, Any] | None, hand_in: HandIn) -> list[Callable[[Context], Rule]]:
    """Return the rules for a `Trial`, given as JSON, or with None for a plain check."""
    if settings is None:
        return [Forecaster]
    trial = Trial(**settings)
    rules: list[Any] = [LossCurves, Updates, *[Planner] * trial.plans]
    return [functools.partial(x, trial=trial, hand_in=hand_in) for x in rules]
