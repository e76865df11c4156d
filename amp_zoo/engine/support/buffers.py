"""Undo what a skipped step's forward pass wrote, such as NaN in BatchNorm's running mean."""

import torch
from torch import Tensor, nn

from amp_zoo.precision.torch_private import buffer_table, copy_all


class BufferSnapshot:
    """Saves and restores a model's buffers: those changed in place, replaced or newly added."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [buffer_table(module) for module in model.modules()]
        self._saved_tables: list[dict[str, Tensor | None]] = []
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    @torch.no_grad()
    def save(self) -> None:
        self._saved_tables = [dict(table) for table in self._tables]
        buffers = [x for table in self._tables for x in table.values() if x is not None]
        if [id(x) for x in buffers] == [id(x) for x in self._buffers]:
            copy_all(self._copies, buffers)
        else:
            self._buffers, self._copies = buffers, [buffer.clone() for buffer in buffers]

    @torch.no_grad()
    def restore(self) -> None:
        for table, saved in zip(self._tables, self._saved_tables, strict=True):
            table.clear()
            table.update(saved)
        copy_all(self._buffers, self._copies)
