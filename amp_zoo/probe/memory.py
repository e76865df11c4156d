"""Count the bytes of the tensors that the script has on its device, as CUDA's allocator would."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from amp_zoo.precision.torch_private.watching import are_the_only_users, is_plain, local_values

_GRANULE = 512  # CUDA's allocator rounds each size up to this


class LiveBytes:
    """The storages that are on the device. Kernels' workspaces are not among them.

    Attributes:
        peak: The most bytes that there have been since `reset_peak`.
    """

    def __init__(self) -> None:
        self._total = self.peak = 0
        self._sizes: dict[int, tuple[int, Any]] = {}  # by id, with the reference that tells the end
        self._borrowed: dict[int, list[weakref.ref[Tensor]]] = {}

    @property
    def now(self) -> int:
        for key, references in list(self._borrowed.items()):
            views = [x for reference in references if (x := reference()) is not None]
            if not views:
                self._borrowed.pop(key, None)
            elif are_the_only_users(views):
                self._free(key)
        return self._total

    def borrow(self, view: Tensor) -> None:
        """Note a view of the probe's own, which must not count as keeping its storage alive."""
        if (key := self._key(view)) in self._sizes:
            others = [x for x in self._borrowed.get(key, ()) if x() is not None]
            self._borrowed[key] = [*others, weakref.ref(view)]

    def add(self, tensors: Iterable[Any]) -> None:
        for tensor in filter(is_plain, map(local_values, tensors)):
            storage = tensor.untyped_storage()
            if (key := id(storage)) not in self._sizes:
                # Of a data set on the host, only the slice that is sent would be copied.
                size = -(-min(storage.nbytes(), tensor.nbytes) // _GRANULE) * _GRANULE
                self._sizes[key] = size, weakref.ref(storage, lambda _, key=key: self._free(key))  # type: ignore[misc]
                self._total += size
        if self._total > self.peak:
            self.peak = max(self.peak, self.now)

    def holds_any(self, tensors: Iterable[Tensor]) -> bool:
        return any(self._key(x) in self._sizes for x in tensors)

    def size_of(self, tensors: Iterable[Tensor]) -> int:
        keys = {self._key(local_values(x)) for x in tensors}
        return sum(self._sizes[x][0] for x in keys if x in self._sizes)

    def reset_peak(self) -> None:
        self.peak = self.now

    def clear(self) -> None:
        self._sizes.clear()
        self._borrowed.clear()
        self._total = self.peak = 0

    def _free(self, key: int) -> None:
        self._total -= self._sizes.pop(key, (0, None))[0]
        self._borrowed.pop(key, None)

    def _key(self, tensor: Tensor) -> int:
        return id(tensor.untyped_storage()) if is_plain(tensor) else 0


live_bytes = LiveBytes()
