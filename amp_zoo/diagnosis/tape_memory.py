"""Hold the tensors of a recorded pass while it is run again, and free each after its last use."""

import bisect
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from amp_zoo.diagnosis.trace import MeasurementError
from amp_zoo.precision.tensors import is_dense
from amp_zoo.probe.ops import WIDE
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import Block, Entry, View
from amp_zoo.probe.twins import memory_of


class Schedule:
    """When each block is used.

    Attributes:
        room: The bytes that a pass may hold on the device, or None for any number. With
            `saves_memory` it is what the script's own pass held at its peak.
    """

    def __init__(self, recording: Recording, saves_memory: bool) -> None:
        self.uses: dict[Block, list[int]] = defaultdict(list)
        for index, item in enumerate(recording.items):
            for block in {*item.reads, *(item.writes if isinstance(item, Entry) else ())}:
                self.uses[block].append(index)
        self.last_used: dict[int, list[Block]] = defaultdict(list)
        changes = [0] * (len(recording.items) + 1)
        for block, uses in self.uses.items():
            self.last_used[uses[-1]].append(block)
            changes[uses[0]] += block.size * block.is_computed
            changes[uses[-1] + 1] -= block.size * block.is_computed
        self.room = int(torch.tensor(changes).cumsum(0).max()) if saves_memory else None


class Memory:
    """The values of each block, as a vector. That may be wider than the recorded dtype."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._values: dict[Block, Tensor] = {}  # only this pass's own
        self._whole: set[Block] = set()  # those that are held as the tensor itself
        self._on_host: dict[Block, torch.UntypedStorage] = {}

    def has(self, block: Block) -> bool:
        return block in self._values or block.values is not None

    def is_widened(self, block: Block) -> bool:
        return (
            block.dtype in WIDE and block in self._values and self._values[block].dtype not in WIDE
        )

    def tensor(self, view: View) -> Tensor:
        block, values = view.block, self._load(view.block)
        if view.stride is None or block in self._whole:
            return values
        if view.dtype != block.dtype:  # complex numbers as pairs, or a float's bits as integers
            is_widened = self.is_widened(block) and view.dtype in WIDE
            values = values if is_widened else values.to(block.dtype)
            values = values.view(WIDE[view.dtype] if is_widened else view.dtype)
        tensor = values.as_strided(view.shape, view.stride, view.offset)
        return tensor.conj() if view.is_conj else tensor

    def own(self, block: Block) -> Tensor:
        """Return a block's values in memory that may be written."""
        if block not in self._values:
            self._values[block] = self._load(block).clone()
        return self._load(block)

    def put(self, block: Block, values: Tensor) -> None:
        self._values[block] = values

    def overwrite(self, view: View, values: Tensor) -> None:
        self.own(view.block)
        if 0 not in (view.stride or (0,)):  # an expanded tensor cannot be written
            self.tensor(view).copy_(values)

    def adopt(self, view: View, result: Tensor) -> Tensor | None:
        """Take an op's result for a view. If its layout is another, return where to copy it."""
        block = view.block
        if view.stride is None or not is_dense(result) or result.shape != view.shape:
            # A workspace, like an RNN's, has another size in fp32, and is only handed to backward.
            if is_dense(result) and result.dtype != torch.uint8 and view.shape.numel():
                if result.numel() != view.shape.numel():
                    raise MeasurementError("the shape of a result depends on its precision")
                return self._blank_for(view, result.dtype).view(result.shape)
            self._whole.add(block)
            self._values[block] = result
            return None
        steps = zip(view.shape, view.stride, result.stride(), strict=True)
        values = memory_of(result)
        is_same = all(own == recorded for size, recorded, own in steps if size > 1)
        is_same &= (result.storage_offset(), result.is_conj()) == (view.offset, view.is_conj)
        if is_same and len(values) * block.dtype.itemsize >= block.size:
            self._values[block] = values
            return None
        return self._blank_for(view, result.dtype)

    def after(self, index: int) -> None:
        """Free what the item at `index` was the last to use, and make room if that is needed."""
        for block in self._schedule.last_used.get(index, ()):
            self._values.pop(block, None)
        if (room := self._schedule.room) is None:
            return
        sizes = {x: values.untyped_storage().nbytes() for x, values in self._dense_values()}
        excess = sum(sizes.values()) - room
        for block in sorted(sizes, key=lambda x: -self._next_use(x, index)) if excess > 0 else ():
            if excess > 0 and sizes[block] and self._next_use(block, index) > index + 1:
                excess -= sizes[block]
                self._move_to_host(block)

    def _blank_for(self, view: View, dtype: torch.dtype) -> Tensor:
        block = view.block
        count = block.size // block.dtype.itemsize
        self._values[block] = torch.zeros(count, dtype=dtype, device=block.device)
        return self.tensor(view)

    def _load(self, block: Block) -> Tensor:
        if block in self._on_host:
            storage, saved = self._values[block].untyped_storage(), self._on_host.pop(block)
            storage.resize_(saved.nbytes())
            storage.copy_(saved)
        if block in self._values:
            return self._values[block]
        if (values := block.values) is None:  # it comes from torch.empty, or only its shape matters
            return torch.zeros(
                block.size // block.dtype.itemsize, dtype=block.dtype, device=block.device
            )
        if isinstance(values, weakref.ref):
            if (alive := values()) is None:
                raise MeasurementError("the weights have been replaced since they were recorded")
            values = torch.empty(0, dtype=block.dtype, device=block.device).set_(alive)
        if is_dense(values) and values.untyped_storage().nbytes() < block.size:
            raise MeasurementError("the script has freed a tensor that the pass began with")
        return values

    def _dense_values(self) -> list[tuple[Block, Tensor]]:
        return [(block, x) for block, x in self._values.items() if is_dense(x)]

    def _next_use(self, block: Block, index: int) -> int:
        uses = self._schedule.uses[block]
        return uses[min(bisect.bisect_right(uses, index), len(uses) - 1)]

    def _move_to_host(self, block: Block) -> None:
        """Empty a storage but keep it, as the trace and the twins know a tensor by that."""
        storage = self._values[block].untyped_storage()
        self._on_host[block] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        storage.resize_(0)
