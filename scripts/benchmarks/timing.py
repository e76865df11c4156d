"""Time contenders in turns, so that whatever else the machine does meets them all alike."""

import contextlib
import functools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

from amp_zoo.engine.seeding import seed_generators
from benchmarks.contenders import Contender
from benchmarks.workloads import Workload

Times = dict[str, list[float]]  # by contender, the seconds of its step in each round
Host = Callable[[int, Callable[[], None]], None]


def race(
    workload: Workload,
    contenders: Mapping[str, Contender],
    warm_up: int,
    rounds: int,
    lightning: Host | None = None,
) -> Times:
    """In each round, each takes one step on the same batch, in a shuffled order."""
    device, order = torch.device(workload.config.device), random.Random(0)
    times: Times = defaultdict(list)
    total, number, handed_back = warm_up + rounds, 0, 0.0
    seed = functools.partial(seed_generators, workload.config.seed, "model", device=device)

    lightnings_turn = contextlib.ExitStack()

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def one_round() -> None:
        nonlocal number, handed_back
        if lightning and number:
            times["lightning"].append(now() - handed_back)
            lightnings_turn.close()
        for name in order.sample(list(contenders), len(contenders)) if number < total else ():
            seed(number, 0)  # the draws that our step will take
            with contenders[name].turn():
                started = now()
                contenders[name].step(number)
                times[name].append(now() - started)
        if lightning and number < total:
            seed(number, 0)
            lightnings_turn.enter_context(contenders["plain_tuned"].turn())
        number, handed_back = number + 1, now()

    if lightning:
        lightning(total, one_round)
    while number < total:
        one_round()
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    quartiles = statistics.quantiles(values, method="inclusive") if values[1:] else [*values] * 3
    return dict(zip(("lower_quartile", "median", "upper_quartile"), quartiles, strict=True))


def ratio(times: Times, name: str, base: str) -> dict[str, float]:
    """Of steps in the same round."""
    return spread([own / other for own, other in zip(times[name], times[base], strict=True)])
