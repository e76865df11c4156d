"""Randomness as a function of (seed, purpose, position). Nothing uses a running generator."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "little")


def seed_generators(*key: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy, torch's CPU and `device` from `key`."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend
    else:
        torch.manual_seed(seed)
