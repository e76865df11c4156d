"""Share a run's steps among its stages."""

import itertools
from collections.abc import Mapping

from amp_zoo.errors import UserError


def plan_stages(shares: Mapping[str, float], steps: int) -> dict[str, range]:
    """Give each stage, in order, its share of `steps`, and at least one step."""
    if steps < len(shares):
        raise UserError(f"trainer.steps={steps} is too few for the {len(shares)} stages.")
    plan: dict[str, range] = {}
    start, total = 0, sum(shares.values())
    for name, share_so_far in zip(shares, itertools.accumulate(shares.values()), strict=True):
        later_stages = len(shares) - len(plan) - 1
        stop = min(max(round(steps * share_so_far / total), start + 1), steps - later_stages)
        plan[name], start = range(start, stop), stop
    return plan
