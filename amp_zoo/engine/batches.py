"""Batches keyed by seed and position, so that workers, precision and resuming change none."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset

from amp_zoo import broken_files
from amp_zoo.engine.hashing import batch_fingerprint
from amp_zoo.engine.seeding import derive_seed, seed_generators
from amp_zoo.engine.task import Samples
from amp_zoo.engine.workers import ignore_stop_signals, naming_full_shared_memory, share_from_worker
from amp_zoo.errors import UserError

_MOST_STAND_INS = 100


class Batch(NamedTuple):
    values: Any  # None if all of its samples were left out
    fingerprint: str
    left_out: Sequence[str] = ()


@dataclasses.dataclass
class Batches(Dataset[Batch | UserError]):
    """Batch n holds positions n × size onward of an endless stream of epochs.

    With `one_epoch` the stream ends, and a broken sample is left out with none in its place.
    """

    samples: Samples
    collate: Callable[[list[Any]], Any]
    size: int
    key: tuple[object, ...]
    shuffle: bool
    one_epoch: bool = False
    may_skip: bool = dataclasses.field(default_factory=broken_files.may_skip)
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
        """In training, another sample stands in for a broken one, so batches keep their size."""
        index, key = self._index_at(position), (*self.key, "sample", position)
        for _ in range(_MOST_STAND_INS):
            seed_generators(*key)
            try:
                return self.samples[index]
            except UserError as error:
                if not self.may_skip:
                    raise broken_files.with_hint(error) from error
                left_out.append(str(error))
            if self.one_epoch:
                return None
            key = (*key, "instead")
            index = derive_seed(*key) % len(self.samples)
        raise UserError(f"{_MOST_STAND_INS} samples in a row are broken. The last: {left_out[-1]}")

    def _index_at(self, position: int) -> int:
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
            worker_init_fn=ignore_stop_signals,
            pin_memory=pin,
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            broken_files.note(batch.left_out)
            yield batch


def _in_groups(order: list[int], groups: Sequence[int], size: int, lead: int) -> torch.Tensor:
    """Rearrange an epoch so that each batch is of one group, but for those of the leftovers.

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
    """Workers have one thread, and a sum split over several rounds differently.

    Not `torch.set_num_threads`: it rebuilds pools and caches, which slows the next step by half.
    """
    return _openmp().limit(limits=1)
