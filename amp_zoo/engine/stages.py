"""Share a run's steps among its stages, and start one."""

import itertools
from collections.abc import Iterator, Mapping

from amp_zoo.engine import ranks
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.config import RunConfig
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.replicas import copy_state_from_first
from amp_zoo.engine.seeding import seed_generators
from amp_zoo.engine.task import Task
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


def begin_stage(infer: Inference, seed: int, stage: str) -> None:
    seed_generators(seed, "begin", stage, device=infer.policy.device)
    ranks.gather(lambda: infer.task.begin_stage(stage, infer))
    copy_state_from_first(infer.task)


def stage_batches(task: Task, config: RunConfig, stage: str) -> Batches:
    samples, key = task.train_data(stage), (config.seed, stage)
    if len(samples) == 0:
        raise UserError("The training data holds no samples.")
    return Batches(samples, task.collate, config.trainer.batch_size, key, shuffle=True)


def own_batch_numbers(stage_steps: range, accumulate: int) -> Iterator[int]:
    """This rank's micro-batches. All ranks together take those of one process that accumulates."""
    for step in stage_steps:
        first = (step * ranks.count() + ranks.own()) * accumulate
        yield from range(first, first + accumulate)
