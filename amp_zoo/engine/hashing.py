"""Fingerprints that show whether two runs saw the same batches or reached the same weights."""

import hashlib
from typing import Any

import torch

from amp_zoo.precision.tensors import tensors_in


def tensors_sha256(value: Any) -> str:
    """Hash the dtype, shape and values of every tensor in a batch or a `state_dict`."""
    digest = hashlib.sha256()
    for tensor in tensors_in(value):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            flat = tensor.detach().cpu().contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def chain_sha256(so_far: str, addition: str) -> str:
    """Extend a running hash. Unlike a hashlib object, the result fits in a checkpoint."""
    return hashlib.sha256((so_far + addition).encode()).hexdigest()
