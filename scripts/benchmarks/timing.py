"""Time contenders in turns, so that whatever else the machine does meets them all alike."""

import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch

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
    steps_in_a_turn: int = 3,
) -> Times:
    """In each round, each takes a turn on the same batches, in a shuffled order.

    On an accelerator a turn is several steps, so that a loop gains from running ahead of it.
    """
    device, order = torch.device(workload.config.device), random.Random(0)
    block = 1 if device.type == "cpu" else steps_in_a_turn
    times: Times = defaultdict(list)
    total, number, handed_back = block * (warm_up + rounds), 0, 0.0
    lightnings_turn = contextlib.ExitStack()

    def now() -> float:
        synchronize(workload.config.device)
        return time.perf_counter()

    def one_round() -> None:
        for name in order.sample(list(contenders), len(contenders)):
            workload.seed_step(number)
            with contenders[name].turn():
                started = now()
                for step in range(number, number + block):
                    contenders[name].step(step)
                times[name].append((now() - started) / block)

    def between_lightnings_steps() -> None:
        nonlocal number, handed_back
        if number and number % block == 0:
            times["lightning"].append((now() - handed_back) / block)
            lightnings_turn.close()
        if number < total and number % block == 0:
            one_round()
            workload.seed_step(number)
            lightnings_turn.enter_context(contenders["plain_tuned"].turn())
            handed_back = now()
        number += 1

    if lightning:
        lightning(total, between_lightnings_steps)
    while number < total:
        one_round()
        number += block
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def require_applied_steps(skipped_steps: int, steps: int) -> None:
    if skipped_steps > steps / 4:
        raise RuntimeError(f"{skipped_steps} of {steps} steps were skipped, which is faster.")


def spread(values: Sequence[float]) -> dict[str, float]:
    quartiles = statistics.quantiles(values, method="inclusive") if values[1:] else [*values] * 3
    return dict(zip(("lower_quartile", "median", "upper_quartile"), quartiles, strict=True))


def ratio(times: Times, name: str, base: str) -> dict[str, float]:
    """Of steps in the same round."""
    return spread([own / other for own, other in zip(times[name], times[base], strict=True)])
