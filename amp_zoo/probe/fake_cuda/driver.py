"""Answer the calls that would go to CUDA's driver: device queries, streams, events and memory."""

import collections
import contextlib
import os
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.frames import calling_file, is_model_code
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.patching import replaced, wrapped

_MEMORY = 16 << 30  # what scripts that size their batch by it are told
_CARD = types.SimpleNamespace(
    name="emulated CUDA device",
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=1,
    is_integrated=False,
    uuid="emulated",
)
_PRESENCE = ("is_available", "is_initialized", "device_count")  # torch is told the truth of these
_DO_NOTHING = """
    init set_device synchronize empty_cache ipc_collect set_stream set_per_process_memory_fraction
    reset_accumulated_memory_stats set_rng_state set_rng_state_all set_sync_debug_mode
"""
_RESETS = "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached"
_ZERO = "utilization memory_usage temperature power_draw"


class Event:
    """Work on a CPU is done when its call returns, so an event is only a time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Self) -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, other: Any = None) -> None:
        """There is nothing to wait for."""

    synchronize = wait


class Stream(Event, contextlib.nullcontext):
    """Likewise, a stream is always done."""

    cuda_stream, enter_result = 0, None
    wait_stream = wait_event = Event.wait

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


class _Context(contextlib.nullcontext, contextlib.ContextDecorator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def current_device() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _device_count() -> int:
    """One device, or under torchrun one for each process."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    for name, answer in _cuda_answers().items():
        for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(owner, name):
                yield wrapped(
                    owner, name, _for_the_script(answer) if name in _PRESENCE else _always(answer)
                )
    for name, answer in _accelerator_answers().items():
        if hasattr(torch.accelerator, name):
            yield wrapped(torch.accelerator, name, _for_the_script(answer))
    for name in ("range_push", "range_pop", "mark"):
        yield wrapped(torch.cuda.nvtx, name, lambda *_, **__: None)
    for name, fake in (("Event", Event), ("Stream", Stream), ("device", _Context)):
        yield replaced(torch.cuda, name, fake)
    yield replaced(torch.cuda, "default_generators", (torch.Generator(),) * _device_count())
    # A script may allow only an attention kernel that the CPU lacks.
    yield wrapped(*watching.MATH_ATTENTION_SWITCH, lambda stock, _: stock(True))
    yield wrapped(torch, "get_autocast_gpu_dtype", lambda stock: _autocast_dtype())
    yield wrapped(torch, "get_autocast_dtype", _answer_autocast_dtype)


def _cuda_answers() -> dict[str, Callable[[], Any]]:
    return {
        **dict.fromkeys(_DO_NOTHING.split(), lambda: None),
        **dict.fromkeys(_ZERO.split(), lambda: 0),
        **dict.fromkeys(_RESETS.split(), live_bytes.reset_peak),
        **{f"memory_{x}": lambda: live_bytes.now for x in ("allocated", "reserved", "cached")},
        **{f"max_memory_{x}": lambda: live_bytes.peak for x in ("allocated", "reserved", "cached")},
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": _device_count,
        "current_device": current_device,
        "get_device_name": lambda: _CARD.name,
        "get_device_capability": lambda: (_CARD.major, _CARD.minor),
        "get_device_properties": lambda: _CARD,
        "mem_get_info": lambda: (max(_MEMORY - live_bytes.now, 0), _MEMORY),
        "memory_stats": _memory_stats,
        "memory_summary": lambda: f"Emulated: {live_bytes.now} bytes, at most {live_bytes.peak}.",
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": _Context,
        # All random numbers come from the CPU's generator.
        "initial_seed": torch.initial_seed,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }


def _memory_stats() -> dict[str, int]:
    stats: dict[str, int] = collections.defaultdict(int)
    for name in ("allocated", "active", "reserved"):
        stats[f"{name}_bytes.all.current"] = live_bytes.now
        stats[f"{name}_bytes.all.peak"] = live_bytes.peak
    return stats


def _accelerator_answers() -> dict[str, Callable[[], Any]]:
    return _cuda_answers() | {
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device_index": current_device,
        "set_device_index": lambda: None,
        "device_index": _Context,
    }


def _always(answer: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer()


def _for_the_script(answer: Callable[[], Any]) -> Callable[..., Any]:
    """Return a handler that gives `answer()` to all callers but torch and amp_zoo."""

    def handler(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return answer() if is_model_code(calling_file()) else stock(*args, **kwargs)

    return handler


def _autocast_dtype() -> torch.dtype:
    """Outside a block it is fp16 for CUDA, where the CPU's autocast would say bf16."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16


def _answer_autocast_dtype(stock: Callable[..., Any], device_type: str) -> torch.dtype:
    return _autocast_dtype() if device_type == "cuda" else stock(device_type)
