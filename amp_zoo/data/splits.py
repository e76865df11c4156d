"""Hold samples out for validation."""

import logging
import random
from collections.abc import Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


def seeded_split(items: Sequence[T], fraction: float, seed: int) -> tuple[list[T], list[T]]:
    """Hold a random `fraction` out. Return training and validation items, in their old order.

    `seed` is not the run's, so that runs of all seeds are scored on the same items.
    """
    if not fraction or len(items) < 2:
        log.warning("Nothing is held out: scores are those of the training data.")
        return list(items), list(items)
    count = min(max(1, round(fraction * len(items))), len(items) - 1)
    generator = random.Random(seed)
    # random() is the one method whose sequence Python promises to keep.
    held_out = set(sorted(range(len(items)), key=lambda _: generator.random())[:count])
    return (
        [item for index, item in enumerate(items) if index not in held_out],
        [item for index, item in enumerate(items) if index in held_out],
    )


def evenly_spaced(items: Sequence[T], limit: int | None) -> list[T]:
    """Return at most `limit` items, evenly spaced. None keeps all."""
    count = min(len(items), limit or len(items))
    return [items[index * len(items) // count] for index in range(count)]
