"""Divide a run's steps among its stages, begin a stage, and choose its batches."""

import itertools
from collections.abc import Iterator, Mapping

from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import broadcast_state
from amp_zoo.engine import hooks
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.seeding import seed_generators
from amp_zoo.engine.task import Task
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig


def plan_stages(weights: Mapping[str, float], steps: int) -> dict[str, range]:
    """Return each stage's steps, in proportion to its weight: at least one, unless that is 0."""
    waiting = sum(weight > 0 for weight in weights.values())
    if steps < waiting:
        raise UserError(f"trainer.steps={steps} is too few for {waiting} trained stages.")
    plan: dict[str, range] = {}
    start = stop = 0
    for name, weight_so_far in zip(weights, itertools.accumulate(weights.values()), strict=True):
        if weights[name] > 0:
            waiting -= 1
            due = round(steps * weight_so_far / sum(weights.values()))
            stop = min(max(due, start + 1), steps - waiting)
        plan[name], start = range(start, stop), stop
    return plan


def begin_stage(infer: Inference, seed: int, stage: str) -> None:
    """Call the task's `begin_stage`, seeded, and leave all ranks with the same state."""
    seed_generators(seed, "begin", stage, device=infer.policy.device)
    ranks.gather(lambda: infer.task.begin_stage(stage, infer))
    broadcast_state(infer.task)


def stage_batches(task: Task, config: RunConfig, stage: str) -> Batches:
    """Return the endless stream of a stage's training batches."""
    samples = hooks.samples_of(task.train_data(stage), "train_data")
    if len(samples) == 0:
        raise UserError("The training data holds no samples.")
    size, key = config.trainer.batch_size, (config.seed, stage)
    return Batches(
        samples, task.collate, size, key, shuffle=True, broken_files=task.broken_file_log
    )


def batch_numbers(stage_steps: range, accumulate: int) -> Iterator[int]:
    """Yield the numbers of this rank's micro-batches.

    N ranks together take the micro-batches of one process that accumulates N times as many.
    """
    for step in stage_steps:
        first = (step * ranks.world_size() + ranks.rank()) * accumulate
        yield from range(first, first + accumulate)
