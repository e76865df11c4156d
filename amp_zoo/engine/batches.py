"""Load batches reproducibly: each depends only on the seed and its number.

So the number of workers, the precision, and stopping and resuming change no batch.
"""

import contextlib
import dataclasses
import errno
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset

from amp_zoo.data.broken_files import BrokenFiles, with_hint
from amp_zoo.engine.support.hashing import batch_fingerprint
from amp_zoo.engine.support.seeding import derive_seed, seed_generators
from amp_zoo.engine.support.workers import (
    naming_full_shared_memory,
    prepare_worker,
    share_from_worker,
)
from amp_zoo.engine.task_types import Samples
from amp_zoo.errors import UserError
from amp_zoo.precision.tensors import map_tensors

_MOST_SUBSTITUTES = 100
# These are the machine's faults, and say nothing of the file that was being read.
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)


@dataclasses.dataclass(frozen=True)
class Batch:
    """What a worker hands over: the collated samples, their hash, and any broken files."""

    values: Any  # None if all of its samples were left out
    fingerprint: str
    left_out: Sequence[str] = ()

    def pin_memory(self) -> "Batch":
        """Pin the tensors, for the DataLoader. A data set may also hold some on the GPU already."""
        values = map_tensors(_pinned, self.values)
        return dataclasses.replace(self, values=values)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor


@dataclasses.dataclass
class Batches(Dataset[Batch | UserError]):
    """A data set of batches. Batch n holds positions n × size onward of a stream of epochs.

    The stream is endless. With `one_epoch` it ends, and a broken sample gets no substitute.
    """

    samples: Samples
    collate: Callable[[list[Any]], Any]
    size: int
    key: tuple[object, ...]
    shuffle: bool
    one_epoch: bool = False
    broken_files: BrokenFiles = dataclasses.field(default_factory=BrokenFiles)
    _epoch: int = -1
    _order: torch.Tensor | None = None

    def __getitem__(self, number: int) -> Batch | UserError:
        left_out: list[str] = []
        start, stop = number * self.size, (number + 1) * self.size
        positions = range(start, min(stop, len(self.samples)) if self.one_epoch else stop)
        try:
            with _one_thread():
                samples = [self._sample_at(position, left_out) for position in positions]
                if left_out and self.one_epoch:
                    samples = [sample for sample in samples if sample is not None]
                with naming_full_shared_memory():
                    values = self.collate(samples) if samples else None
                    share_from_worker(values)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return Batch(values, "" if self.one_epoch else batch_fingerprint(values), left_out)

    def _sample_at(self, position: int, left_out: list[str]) -> Any:
        """Load one sample. In training a broken one is substituted, so batches keep their size."""
        index, key = self._index_at(position), (*self.key, "sample", position)
        for _ in range(_MOST_SUBSTITUTES):
            seed_generators(*key)
            try:
                return self.samples[index]
            except (UserError, OSError) as error:
                reason = _why_broken(error, index)
                if not self.broken_files.may_skip:
                    raise with_hint(reason) from error
                left_out.append(reason)
            if self.one_epoch:
                return None
            key = (*key, "instead")
            index = derive_seed(*key) % len(self.samples)
        raise UserError(
            f"{_MOST_SUBSTITUTES} samples in a row are broken. The last: {left_out[-1]}"
        )

    def _index_at(self, position: int) -> int:
        """Return the index of the sample at this position. Each epoch is shuffled anew."""
        epoch, offset = divmod(position, len(self.samples))
        if not self.shuffle:
            return offset
        if self._order is None or epoch != self._epoch:
            generator = torch.Generator().manual_seed(derive_seed(*self.key, "order", epoch))
            self._epoch, self._order = epoch, torch.randperm(len(self.samples), generator=generator)
            if (groups := getattr(self.samples, "groups", None)) is not None:
                lead = -epoch * len(self.samples) % self.size
                self._order = _in_groups(self._order.tolist(), groups, self.size, lead)
        return int(self._order[offset])

    def load(self, numbers: Iterable[int], workers: int, pin: bool = False) -> Generator[Batch]:
        """Yield the batches with these numbers. Closing the generator ends the workers."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=prepare_worker,
            pin_memory=pin,
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            self.broken_files.record(batch.left_out)
            yield batch


def _why_broken(error: UserError | OSError, index: int) -> str:
    """Describe a sample that cannot be read. A user's data set reports one with an OSError."""
    if isinstance(error, UserError):
        return str(error)
    if error.errno in _OUT_OF_RESOURCES:
        raise error
    return f"Cannot read sample {index}: {type(error).__name__}: {error}"


def _in_groups(order: list[int], groups: Sequence[int], size: int, lead: int) -> torch.Tensor:
    """Reorder an epoch so that each batch comes from one group. Only the leftovers are mixed.

    The first `lead` samples complete a batch that the epoch before began.
    """
    waiting: dict[int, list[int]] = defaultdict(list)
    arranged = order[:lead]
    for index in order[lead:]:
        waiting[groups[index]].append(index)
        if len(waiting[groups[index]]) == size:
            arranged += waiting.pop(groups[index])
    return torch.tensor(arranged + [index for group in sorted(waiting) for index in waiting[group]])


def _unchanged(batch: Any) -> Any:
    return batch


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _one_thread() -> contextlib.AbstractContextManager[Any]:
    """Limit torch to one thread, as in a worker, because a sum on several rounds differently.

    `torch.set_num_threads` would do, but it rebuilds pools and caches, which slows the next step.
    """
    return _openmp().limit(limits=1)
