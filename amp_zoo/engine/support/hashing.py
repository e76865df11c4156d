"""Fingerprints that show whether two runs saw the same batches or reached the same weights."""

import hashlib
from typing import Any

import torch
import xxhash

from amp_zoo.precision.tensors import tensors_in


def tensors_sha256(value: Any) -> str:
    """Hash the dtype, shape and values of every tensor in a `state_dict`."""
    return _hash_tensors(value, hashlib.sha256())


def batch_fingerprint(batch: Any) -> str:
    """Hash every tensor in a batch, with XXH3, which is several times as fast as SHA-256."""
    return _hash_tensors(batch, xxhash.xxh3_128())


def _hash_tensors(value: Any, digest: Any) -> str:
    for tensor in tensors_in(value):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            _hash_tensors([sparse.indices(), sparse.values()], digest)
        elif tensor.numel():
            flat = tensor.detach().cpu().contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def chain_sha256(so_far: str, addition: str) -> str:
    """Extend a running hash. Unlike a hashlib object, the result fits in a checkpoint."""
    return hashlib.sha256((so_far + addition).encode()).hexdigest()
