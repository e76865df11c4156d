"""Seed the random number generators from a key, such as (seed, "sample", position).

Each sample and each step is seeded afresh, so no generator's state need be saved to resume.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(*key: object) -> int:
    """Hash `key` into a 32-bit seed."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "little")


def seed_generators(*key: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy, torch's CPU and `device` from `key`."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU too
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """Put those generators back as they were, so that the user's own random numbers go on."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
