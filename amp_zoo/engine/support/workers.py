"""The DataLoader's worker processes: how many there are, and how they hand batches over."""

import contextlib
import gc
import os
import re
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from amp_zoo.distributed.signals import STOP_SIGNALS
from amp_zoo.errors import UserError
from amp_zoo.precision.tensors import tensors_in

_MOST_WORKERS = 8  # each holds two batches in shared memory, and a cache of its own
# What torch says when /dev/shm cannot take a batch, or a worker is killed for writing to it.
OUT_OF_SHARED_MEMORY = re.compile(r"shared memory|(write to|resize) file </torch_|Bus error")
SHARED_MEMORY_ADVICE = (
    "Out of shared memory (/dev/shm), through which workers hand over their batches. Enlarge it "
    "(docker run --shm-size=8g), or lower trainer.workers; 0 needs none."
)


def count_workers(setting: int | None, device: torch.device) -> int:
    """Return `trainer.workers`, or if that is null, this rank's spare cores on an accelerator.

    Training on a CPU needs its cores for the step, so it gets no workers.
    """
    if setting is not None:
        return setting
    if device.type == "cpu":
        return 0
    # Slurm and taskset allow fewer cores than the machine has. macOS has no affinity.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    per_rank = (allowed or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(per_rank - 1, 1), _MOST_WORKERS)  # one core launches the kernels


def prepare_worker(worker: int) -> None:
    """Keep a new worker from copying the main process's memory, and from dying with a signal."""
    gc.freeze()  # a collection writes to each object, and so copies the page that it shares
    for number in STOP_SIGNALS:  # all processes may get one, and the main one must still save
        signal.signal(number, signal.SIG_IGN)


def share_from_worker(batch: Any) -> None:
    """In a worker, move a batch's tensors to shared memory.

    Left to the DataLoader, that happens in a thread whose error is lost, and the run hangs.
    """
    if get_worker_info() is not None:
        for tensor in tensors_in(batch):
            if tensor.layout == torch.strided:
                tensor.share_memory_()


@contextlib.contextmanager
def naming_full_shared_memory() -> Iterator[None]:
    """Turn torch's error for a full /dev/shm into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if OUT_OF_SHARED_MEMORY.search(str(error)):
            raise UserError(SHARED_MEMORY_ADVICE) from error
        raise
