"""What `amp_zoo.watch()` adds to a step of a plain AMP loop."""

import contextlib
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import amp_zoo
from amp_zoo.diagnosis.screening import Screening

PERIOD = 53  # steps, in which `watch` makes each of its measurements once
_WARM_UP, _MEASURED_STEPS = 6, 9
# glibc adapts these to the largest block so far, which alone moves a step's time by up to 10%.
_STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def _transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(12)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 48, 10))


# Each takes about 100 ms a step on one CPU core. Many small modules are the dearest to watch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "shufflenet": (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=10), (16, 3, 64, 64)),
    "transformer": (_transformer, (8, 48, 64)),
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=10), (2, 3, 64, 64)),
}


def _train(name: str, connection: Connection) -> None:
    """Take a step for each message, and answer with its CPU time.

    "watch" starts a new watcher first, so that step is measured. "twins" does so too, but leaves
    out the diagnosis that follows if the twins differ from the real values.
    """
    if hasattr(os, "sched_setaffinity"):  # both on one core, as a shared machine's differ in speed
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    with contextlib.ExitStack() as stack:
        while message := connection.recv():
            if message != "step":
                stack.close()
                stack.enter_context(amp_zoo.watch())
            if message == "twins":
                stack.enter_context(mock.patch.object(Screening, "agrees", True))
            start = time.process_time()
            optimizer.zero_grad()
            with amp_zoo.autocast(model):
                loss = F.cross_entropy(model(torch.randn(shape)), torch.randint(10, shape[:1]))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            connection.send(time.process_time() - start)


def watch_cost(name: str, periods: int) -> dict[str, float]:
    """Let two processes take steps in turn, at first both unwatched, and then one watched.

    The first half shows how far the two differ anyway, which the ratio leaves out.
    """
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    workers = [context.Process(target=_train, args=(name, end), daemon=True) for _, end in pipes]
    with mock.patch.dict(os.environ, _STEADY_MALLOC):
        for worker in workers:
            worker.start()
    plain, other = (pipe for pipe, _ in pipes)

    def step(pipe: Connection, message: str = "step") -> float:
        pipe.send(message)
        return pipe.recv()

    def compare(steps: int) -> tuple[float, float, float]:
        """Return a plain step's time, and the other's over it, with its standard error."""
        pairs = [(step(plain), step(other)) for _ in range(steps)]
        seconds = statistics.fmean(first for first, _ in pairs)
        extra = [(second - first) / seconds for first, second in pairs]
        return seconds, 1 + statistics.fmean(extra), statistics.stdev(extra) / math.sqrt(steps)

    compare(_WARM_UP)
    _, before, error_before = compare(periods * PERIOD)
    step(other, "watch")
    compare(_WARM_UP)
    seconds, after, error_after = compare(periods * PERIOD)
    measured, diagnosed = (
        statistics.median(step(other, kind) / step(plain) for _ in range(_MEASURED_STEPS))
        for kind in ("twins", "watch")
    )
    for pipe, worker in zip((plain, other), workers, strict=True):
        pipe.send(None)
        worker.join()
    return {
        "step_seconds": seconds,
        "ratio": after / before,
        "standard_error": math.hypot(error_before, error_after),
        "measured_step": measured,
        "with_any_diagnosis": diagnosed,
    }
