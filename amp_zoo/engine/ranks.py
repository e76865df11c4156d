"""The processes of a run under torchrun. Alone, each function here just does the work.

The first rank alone writes and prints. Nothing here imports torch unless there are several ranks.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from amp_zoo import broken_files
from amp_zoo.engine.signals import Interrupted
from amp_zoo.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

_abandoned = False


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def own() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def is_first() -> bool:
    return own() == 0


def log_name() -> str:
    return "run.log" if is_first() else f"rank{own()}.log"


def abandon() -> None:
    """After a failure, other ranks may be inside a collective. NCCL would wait for it to close."""
    global _abandoned
    _abandoned = count() > 1


def own_device(name: str) -> str:
    """Turn `device=` into this rank's device."""
    if count() == 1 or name == "cpu":
        return name
    from amp_zoo.precision.devices import find_device

    if name == "auto":
        name = find_device(name).type
    if ":" in name:
        raise UserError(f"device={name}: each rank takes its own. Use CUDA_VISIBLE_DEVICES.")
    return name if name == "cpu" else f"{name}:{os.environ.get('LOCAL_RANK', 0)}"


@contextlib.contextmanager
def joined(device_name: str) -> Iterator[None]:
    """Form the process group, unless the caller has. Plain values always travel by gloo."""
    if count() == 1:
        yield
        return
    import torch.distributed as dist

    from amp_zoo.precision.devices import find_device

    def leave(kind: str) -> None:
        if kind == "cpu" or not _abandoned:
            dist.destroy_process_group()

    with contextlib.ExitStack() as undo:
        if not dist.is_initialized():
            kind, backend = find_device(own_device(device_name)).type, "gloo"
            if kind != "cpu":
                backend = f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"
            dist.init_process_group(backend)
            undo.callback(leave, kind)
        yield


def gather(work: Callable[[], T]) -> list[T]:
    """Do `work` on each rank, and return all results in order. If one raises, all do."""
    if count() == 1:
        return [work()]
    import torch.distributed as dist

    result: T | None = None
    problem: BaseException | None = None
    try:
        result = work()
    except (Interrupted, UserError) as error:
        problem = error
    except Exception as error:
        log.debug("Traceback on rank %d:", own(), exc_info=error)
        problem = RuntimeError(f"on rank {own()}: {type(error).__name__}: {error}")
    outcomes: list[Any] = [None] * count()
    dist.all_gather_object(outcomes, (result, problem, broken_files.take_unshared()))
    for _, raised, left_out in outcomes:
        broken_files.note(left_out)
        if raised is not None:
            raise raised
    return [result for result, _, _ in outcomes]


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on the first rank, and return its result on all."""
    results: list[Any] = gather(work if is_first() else lambda: None)
    return results[0]
