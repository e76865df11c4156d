"""Divide a run's steps among its stages, begin a stage, and choose its batches."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping

from amp_zoo.distributed import ranks
from amp_zoo.distributed.replicas import broadcast_state
from amp_zoo.engine.batches import Batches
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.support import hooks
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.engine.task import Task, records_of
from amp_zoo.errors import UserError, first_line
from amp_zoo.runs.config import RunConfig, TrainerConfig

log = logging.getLogger(__name__)

_EVALUATIONS = 10  # in a run, for a curve
_EVALUATION_PERIODS = (40, 500)  # the fewest and the most steps between two
_TRAINED_PER_SCORED = 2  # samples between two evaluations, at least, which bounds their cost


def evaluation_period(options: TrainerConfig, steps: int, scored: float, rank_count: int) -> int:
    """Return `trainer.eval_every`, or for null a period that suits a run and `scored` samples."""
    if options.eval_every is not None:
        return options.eval_every
    shortest, longest = _EVALUATION_PERIODS
    per_step = options.batch_size * options.accumulate * rank_count
    affordable = math.ceil(_TRAINED_PER_SCORED * scored / per_step)
    return max(shortest, min(math.ceil(steps / _EVALUATIONS), longest), affordable)


def plan_run(task: Task, options: TrainerConfig, rank_count: int) -> dict[str, range]:
    """Return each stage's steps, from `trainer.epochs` if that is set, or else `trainer.steps`.

    An epoch is one pass over the data of the first trained stage.
    """
    weights = task.stages()
    trained = [name for name, weight in weights.items() if weight > 0]
    if options.epochs is None or not trained:
        return plan_stages(weights, options.steps)
    count = _sample_count(task, trained[0])
    per_step = options.batch_size * options.accumulate * rank_count
    steps = max(1, math.ceil(round(options.epochs * count / per_step, 9)))  # 1.1 × 10 is over 11
    meaning = f"trainer.epochs={options.epochs:g} of {count} samples is {steps} steps of {per_step}"
    if steps < len(trained):
        raise UserError(f"{meaning}, too few for {len(trained)} trained stages.")
    log.info("%s. trainer.steps is not used.", meaning)
    return plan_stages(weights, steps)


def _sample_count(task: Task, stage: str) -> int:
    try:
        samples = task.train_data(stage)
    except (AttributeError, LookupError, TypeError) as error:
        if type(task).begin_stage is Task.begin_stage:
            raise
        raise UserError(
            f"trainer.epochs counts the samples before any stage begins, but train_data('{stage}') "
            f"then fails: {first_line(error)}. If it needs begin_stage, use trainer.steps."
        ) from error
    return len(hooks.samples_of(samples, "train_data"))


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
    broken_files = records_of(task).broken_files
    return Batches(samples, task.collate, size, key, shuffle=True, broken_files=broken_files)


def batch_numbers(stage_steps: range, accumulate: int) -> Iterator[int]:
    """Yield the numbers of this rank's micro-batches.

    N ranks together take the micro-batches of one process that accumulates N times as many.
    """
    for step in stage_steps:
        first = (step * ranks.world_size() + ranks.rank()) * accumulate
        yield from range(first, first + accumulate)
