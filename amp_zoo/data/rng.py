"""Single random numbers from torch's global generator, which the engine seeds for each sample."""

import math
from typing import Protocol, TypeVar

import torch

T = TypeVar("T", covariant=True)


class Options(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


def uniform(low: float, high: float) -> float:
    """Return a random number between `low` and `high`."""
    return low + (high - low) * torch.rand(()).item()


def log_uniform(low: float, high: float) -> float:
    """Return a random number between `low` and `high` whose logarithm is uniform."""
    return math.exp(uniform(math.log(low), math.log(high)))


def integer(low: int, high: int) -> int:
    """Return a random integer from `low` to `high`, both included."""
    return int(torch.randint(low, high + 1, ()))


def bernoulli(probability: float) -> bool:
    """Return True with this probability."""
    return uniform(0, 1) < probability


def choice(options: Options[T]) -> T:
    """Return one of the options at random."""
    return options[integer(0, len(options) - 1)]
