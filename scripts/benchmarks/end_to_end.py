"""Time a recipe as a user runs it: on files, with workers, from the command line.

A result has these keys:
    images_per_second: After the warm-up. A flow pair counts as one, as does ProDA's pair.
    data_wait_fraction: The part of that time in which the loop waited for a batch.
    compile_seconds: How much longer the warm-up took than as many later steps.
    peak_memory_bytes, skipped_steps, recompilations: Of the whole run.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader, RandomSampler

from amp_zoo.cli.allocator import keep_freed_memory
from amp_zoo.cli.main import main as command_line
from benchmarks.contenders import Plain
from benchmarks.timing import require_applied_steps, synchronize
from benchmarks.workloads import SAFE_SCALE, Workload, compose


@dataclasses.dataclass
class LoaderClock:
    """Times a training loop from outside, by when it asks its DataLoader for batches.

    So our command line and the plain loop are timed alike, and neither is changed for it.
    """

    device: str
    warm_up: int  # batches, like `timed`
    timed: int
    warm_up_seconds: float = 0.0
    seconds: float = 0.0
    waiting_seconds: float = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch all loaders. The last one that is asked for enough batches is the training's."""
        stock = DataLoader.__iter__
        with mock.patch.object(DataLoader, "__iter__", lambda loader: self._watch(stock(loader))):
            yield
        if not self.seconds:
            raise RuntimeError("No DataLoader was asked for enough batches to time them.")

    def _watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        began = started = time.perf_counter()
        waited = 0.0
        for number in itertools.count():
            if number == self.warm_up:
                synchronize(self.device)
                started, waited = time.perf_counter(), 0.0
            elif number == self.warm_up + self.timed:
                synchronize(self.device)
                self.seconds, self.waiting_seconds = time.perf_counter() - started, waited
                self.warm_up_seconds = started - began
            asked = time.perf_counter()
            if (batch := next(batches, None)) is None:
                return
            waited += time.perf_counter() - asked
            yield batch


@dataclasses.dataclass(frozen=True)
class Trial:
    task: str
    overrides: Sequence[str]
    device: str
    warm_up: int  # steps, like `timed`
    timed: int

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed + 1  # asking for the last one's batch stops the clock

    def ours(self, settings: Sequence[str], folder: Path) -> dict[str, Any]:
        arguments = [
            *(*self.overrides, *settings, f"device={self.device}", f"output_dir='{folder}'"),
            *(SAFE_SCALE, f"trainer.steps={self.steps}", "data.val_samples=1"),
            *("trainer.eval_every=0", "trainer.checkpoint_every=0"),
        ]
        options = compose(arguments).config.trainer
        clock = self._clock(options.accumulate)
        # Warnings and errors still show. The progress lines and the closing table do not.
        with clock.watching(), contextlib.redirect_stdout(io.StringIO()):
            if code := command_line(arguments):
                raise RuntimeError(f"The run ended with exit code {code}. Its error is above.")
        summary = json.loads((folder / "summary.json").read_text())
        result = self._result(clock, options.batch_size, summary["skipped_steps"])
        result["peak_memory_bytes"] = summary["peak_memory_bytes"]
        if options.compile or options.cuda_graphs:
            if not summary["compiled"]:
                raise RuntimeError("The run went on uncompiled. The warning above says why.")
            if summary["skipped_cuda_graphs"]:
                raise RuntimeError("torch declined to record CUDA graphs. Its warning says why.")
            steady_seconds = clock.seconds / self.timed * self.warm_up
            result["compile_seconds"] = clock.warm_up_seconds - steady_seconds
            result["recompilations"] = summary["recompilations"]
        return result

    def plain(self) -> dict[str, Any]:
        """Run PyTorch's AMP recipe on the same task, with a shuffling DataLoader."""
        keep_freed_memory()  # as the command line does
        overrides = [*self.overrides, f"trainer.steps={self.steps}"]
        workload = Workload.build(self.task, overrides, self.device, batch_count=0)
        on_gpu, options = self.device != "cpu", workload.config.trainer
        plain = Plain(workload, amp=on_gpu, tuned=False)
        samples = workload.task.train_data(workload.stage)
        sample_count = self.steps * options.accumulate * options.batch_size
        loader: DataLoader[Any] = DataLoader(
            samples,  # type: ignore[arg-type]
            options.batch_size,
            sampler=RandomSampler(samples, num_samples=sample_count),
            collate_fn=workload.task.collate,
            num_workers=workload.workers,
            pin_memory=on_gpu,
        )
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        clock = self._clock(options.accumulate)
        with clock.watching():
            batches = iter(loader)
            for number in range(self.steps):
                plain.step_on(itertools.islice(batches, options.accumulate), number)
        result = self._result(clock, options.batch_size, plain.skipped_steps)
        return result | {"peak_memory_bytes": torch.cuda.max_memory_allocated() if on_gpu else None}

    def _clock(self, accumulate: int) -> LoaderClock:
        return LoaderClock(self.device, self.warm_up * accumulate, self.timed * accumulate)

    def _result(self, clock: LoaderClock, batch_size: int, skipped_steps: int) -> dict[str, Any]:
        require_applied_steps(skipped_steps, self.steps)
        return {
            "steps": self.steps,
            "skipped_steps": skipped_steps,
            "images_per_second": clock.timed * batch_size / clock.seconds,
            "data_wait_fraction": clock.waiting_seconds / clock.seconds,
            "warm_up_seconds": clock.warm_up_seconds,
        }
