"""Save the state of random number generators, and put it back."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

Restore = Callable[[], Any]


def saved_generator(value: Any) -> Restore | None:
    """Return what puts a generator of torch, Python or NumPy back. None for any other object."""
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if (np := sys.modules.get("numpy")) is None:  # a checked script's environment may lack it
        return None
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    return None


def saved_global_generators(device: torch.device) -> list[Restore]:
    """Return the same for the global generators of Python, NumPy, torch's CPU and `device`."""
    saved: list[Restore] = [
        functools.partial(random.setstate, random.getstate()),
        functools.partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    if np := sys.modules.get("numpy"):
        saved.append(functools.partial(np.random.set_state, np.random.get_state()))
    if device.type != "cpu":
        module = torch.get_device_module(device)
        saved.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))
    return saved


@contextlib.contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """Put the global generators back as they were, so that the user's own random numbers go on."""
    with contextlib.ExitStack() as undo:
        for restore in saved_global_generators(device):
            undo.callback(restore)
        yield
