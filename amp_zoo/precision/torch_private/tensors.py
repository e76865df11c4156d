"""The insides of tensors and modules, and fused ops on lists of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers. Unlike `named_buffers`, it has those set to None."""
    return module._buffers


def as_one_module(modules: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """Return a parent of `modules`. Unlike `ModuleDict`, it allows names like "train" or "eval"."""
    parent = torch.nn.Module()
    parent._modules.update(modules)
    return parent


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in few kernel launches. torch fuses only lists of one dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.layout == torch.strided:
            same_targets, same_sources = by_dtype.setdefault(target.dtype, ([], []))
            same_targets.append(target)
            same_sources.append(source)
        else:
            target.copy_(source)
    for same_targets, same_sources in by_dtype.values():
        torch._foreach_copy_(same_targets, same_sources)


def lerp_all(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(list(targets), list(ends), weight)
