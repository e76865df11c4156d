"""Share a run's steps among its stages."""

import itertools
from collections.abc import Mapping

from amp_zoo.errors import UserError


def plan_stages(shares: Mapping[str, float], steps: int) -> dict[str, range]:
    """Give each stage, in order, its share of `steps`: at least one, unless its share is 0."""
    waiting = sum(share > 0 for share in shares.values())
    if steps < waiting:
        raise UserError(f"trainer.steps={steps} is too few for {waiting} trained stages.")
    plan: dict[str, range] = {}
    start = stop = 0
    for name, share_so_far in zip(shares, itertools.accumulate(shares.values()), strict=True):
        if shares[name] > 0:
            waiting -= 1
            due = round(steps * share_so_far / sum(shares.values()))
            stop = min(max(due, start + 1), steps - waiting)
        plan[name], start = range(start, stop), stop
    return plan
