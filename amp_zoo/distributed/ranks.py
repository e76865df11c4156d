"""The processes of a run under torchrun. In a single process, each function just does its work.

Only the main rank, rank 0, writes and prints. torch is imported only if there are several ranks.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from amp_zoo.distributed.signals import Interrupted
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_abandoned = False


def world_size() -> int:
    """Return the number of ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def rank() -> int:
    """Return this process's rank, counted from 0."""
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def log_name() -> str:
    """Return the name of this rank's log file."""
    return "run.log" if is_main() else f"rank{rank()}.log"


def abandon() -> None:
    """Skip the closing of the process group, after a failure.

    Other ranks may be inside a collective, and NCCL would wait for it for ever.
    """
    global _abandoned
    _abandoned = world_size() > 1


def local_device(name: str) -> str:
    """Turn the value of `device=` into this rank's device, such as cuda:2 for local rank 2."""
    if world_size() == 1 or name == "cpu":
        return name
    from amp_zoo.precision.devices import find_device

    if name == "auto":
        name = find_device(name).type
    if ":" in name:
        raise UserError(f"device={name}: each rank takes its own. Use CUDA_VISIBLE_DEVICES.")
    return name if name == "cpu" else f"{name}:{os.environ.get('LOCAL_RANK', 0)}"


@contextlib.contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Initialise the process group, unless the caller has. Python objects always travel by gloo."""
    if world_size() == 1:
        yield
        return
    import torch.distributed as dist

    from amp_zoo.precision.devices import find_device

    def leave(device_type: str) -> None:
        if device_type == "cpu" or not _abandoned:
            dist.destroy_process_group()

    with contextlib.ExitStack() as undo:
        if not dist.is_initialized():
            device_type, backend = find_device(local_device(device_name)).type, "gloo"
            if device_type != "cpu":
                native = dist.get_default_backend_for_device(device_type)
                backend = f"cpu:gloo,{device_type}:{native}"
            dist.init_process_group(backend)
            undo.callback(leave, device_type)
        yield


def gather(work: Callable[[], T]) -> list[T]:
    """Call `work` on each rank, and return all results in rank order. If one raises, all do."""
    if world_size() == 1:
        return [work()]
    import torch.distributed as dist

    result: T | None = None
    problem: BaseException | None = None
    try:
        result = work()
    except (Interrupted, UserError) as error:
        problem = error
    except Exception as error:
        log.debug("Traceback on rank %d:", rank(), exc_info=error)
        problem = RuntimeError(f"on rank {rank()}: {type(error).__name__}: {error}")
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, (result, problem))
    for _, raised in outcomes:
        if raised is not None:
            raise raised
    return [result for result, _ in outcomes]


def on_main(work: Callable[[], T]) -> T:
    """Call `work` on the main rank, and return its result on all."""
    results: list[Any] = gather(work if is_main() else lambda: None)
    return results[0]
