"""Undo what a skipped step's forward pass wrote, such as NaN in BatchNorm's running mean."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from amp_zoo.precision.torch_private import buffer_table, copy_all


class BufferSnapshot:
    """Covers buffers that are changed in place, and those that are assigned or first created."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [buffer_table(module) for module in model.modules()]
        self._saved_tables: list[dict[str, Tensor | None]] = []
        self._buffers: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []  # (buffers, copies) by dtype

    @torch.no_grad()
    def save(self) -> None:
        self._saved_tables = list(map(dict, self._tables))
        buffers = [x for table in self._tables for x in table.values() if x is not None]
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            by_dtype = defaultdict(list)
            for buffer in buffers:
                by_dtype[buffer.dtype].append(buffer)
            self._buffers = buffers
            self._groups = [(same, list(map(torch.empty_like, same))) for same in by_dtype.values()]
        for originals, copies in self._groups:
            copy_all(copies, originals)

    @torch.no_grad()
    def restore(self) -> None:
        for table, saved in zip(self._tables, self._saved_tables, strict=True):
            table.clear()
            table.update(saved)
        for originals, copies in self._groups:
            copy_all(originals, copies)
