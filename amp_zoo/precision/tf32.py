"""Turn TF32 on or off for a block, whichever of torch's two sets of flags the user has set.

torch has old flags (`allow_tf32`, `set_float32_matmul_precision`) and new ones (`fp32_precision`),
and reading an old one raises while the two disagree. So both are set, and both are restored.
cuDNN's default, TF32 unless a parent flag says otherwise, cannot be set: it comes back as "tf32".
"""

import contextlib
from collections.abc import Iterator

import torch

from amp_zoo.precision.torch_private import get_fp32_precision, set_fp32_precision

# The new flags, as (backend, op). One that is "none" inherits from those listed before it.
_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_OPS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 on CUDA until the block ends. oneDNN on a CPU computes in full fp32.

    torch allows TF32 convolutions by default, so strict fp32 has to be asked for.
    """
    new_flags = _take_new_flags()
    matmul_precision, cudnn_tf32 = _take_old_flags()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    for backend, op in _OPS:
        set_fp32_precision(backend, op, "tf32" if allowed and backend == "cuda" else "ieee")
    try:
        yield
    finally:
        # The old flags go first, because setting them also writes the new ones.
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        for (backend, op), value in new_flags.items():
            set_fp32_precision(backend, op, value)


def _take_new_flags() -> dict[tuple[str, str], str]:
    """Return each new flag's own value, or "none" where it inherits. The parents are cleared."""
    in_force = {flag: get_fp32_precision(*flag) for flag in _OPS}
    own = {}
    for flag in _PARENTS:
        own[flag] = get_fp32_precision(*flag)
        set_fp32_precision(*flag, "none")
    for flag in _OPS:
        # A value that changed when its parents were cleared was theirs.
        value = get_fp32_precision(*flag)
        own[flag] = value if value == in_force[flag] else "none"
    return own


def _take_old_flags() -> tuple[str, bool]:
    """Return the old flags. The new ones are overwritten, so that torch lets them be read."""
    for backend, op in _OPS:
        set_fp32_precision(backend, op, "ieee")
    try:
        cudnn_tf32 = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn_tf32 = True
    return torch.get_float32_matmul_precision(), cudnn_tf32
