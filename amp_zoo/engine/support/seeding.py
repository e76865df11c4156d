"""Seed the random number generators from a key, such as (seed, "sample", position).

Each sample and each step is seeded afresh, so no generator's state need be saved to resume.
"""

import hashlib
import random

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
