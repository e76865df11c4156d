"""Undo what a skipped step's forward pass wrote, such as NaN in BatchNorm's running mean."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from amp_zoo.precision.torch_private import copy_all


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._buffers: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []  # (buffers, copies) by dtype

    @torch.no_grad()
    def save(self) -> None:
        buffers = [getattr(module, name) for module, name in self._slots]
        if list(map(id, buffers)) != list(map(id, self._buffers)):  # a module assigned a new one
            by_dtype = defaultdict(list)
            for buffer in buffers:
                by_dtype[buffer.dtype].append(buffer)
            self._buffers = buffers
            self._groups = [(same, list(map(torch.empty_like, same))) for same in by_dtype.values()]
        for originals, copies in self._groups:
            copy_all(copies, originals)

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), buffer in zip(self._slots, self._buffers, strict=True):
            setattr(module, name, buffer)
        for originals, copies in self._groups:
            copy_all(originals, copies)
