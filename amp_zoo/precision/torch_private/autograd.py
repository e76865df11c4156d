"""Look into autograd's graph, and at what it is running."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision.tensors import tensors_in


def running_node() -> int | None:
    """Return the sequence number of the autograd node that backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def newest_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def saved_for_backward(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that one node of autograd's graph holds.

    Those that hooks have packed away, as activation checkpointing does, are left out.
    """
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            raw = getattr(node, name)
            entries = raw if isinstance(raw, tuple) else [raw]
            if all(entry is None or entry.unpack_hook is None for entry in entries):
                public = "saved_tensors" if name == "_raw_saved_tensors" else name[len("_raw") :]
                yield from tensors_in(getattr(node, public))


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a tensor lives inside `vmap`, `jacrev` or the like, and must stay there."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_in_custom_forward() -> bool:
    """Return whether the `forward` of a custom `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_custom_function() -> Any:
    """Return the custom `autograd.Function` class whose `backward` is running, or None."""
    return getattr(torch._C._current_autograd_node(), "_forward_cls", None)


def remove_ddp_hooks(ddp: Any) -> None:
    """Remove the autograd hooks that a DistributedDataParallel has put on its parameters."""
    ddp._remove_autograd_hooks()
