"""Load a recipe's batches in a DataLoader worker, and report the CPU time that each takes.

`loading.py` starts this file once for each revision, with that revision's amp_zoo on the path. So
it imports only what all revisions have. It answers each line of JSON with one: a list of
overrides starts a recipe, and null asks for the next batch.
"""

import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import amp_zoo
from amp_zoo.cli.compose import import_name, load_job
from amp_zoo.cli.configs import hydra_initialised
from amp_zoo.engine.stages import stage_batches


@dataclasses.dataclass
class Stamped(Dataset[Any]):
    """Gives each batch with the worker's CPU time from before it was loaded."""

    batches: Any

    def __getitem__(self, number: int) -> tuple[float, Any]:
        started = time.process_time()
        if isinstance(batch := self.batches[number], Exception):
            raise batch
        return started, batch.values


def costs(overrides: list[str]) -> Iterator[dict[str, float]]:
    """Yield each batch's cost, from the start of its loading to the start of the next one's.

    That includes handing it over through shared memory, which another thread finishes.
    """
    with hydra_initialised():
        job = load_job(overrides)
    task = import_name(job.task_class)(job.task_config)
    stage = list(task.stages())[-1]
    loader = DataLoader(
        Stamped(stage_batches(task, job.config, stage)),
        batch_size=None,
        sampler=range(sys.maxsize),
        collate_fn=tuple,
        num_workers=1,
        prefetch_factor=1,
    )
    samples = job.config.trainer.batch_size
    first_epoch = len(task.train_data(stage)) // samples + 1
    warm = itertools.islice(loader, first_epoch, None)  # any cache is full by then
    for (started, batch), (ended, _) in itertools.pairwise(warm):
        yield {"seconds": ended - started, "bytes": bytes_in(batch), "samples": samples}


def bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(bytes_in, value)) if isinstance(value, list | tuple) else 0


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        if (overrides := json.loads(line)) is not None:
            batches = costs(overrides)
        print(json.dumps(next(batches) | {"package": amp_zoo.__file__}), file=answers, flush=True)


if __name__ == "__main__":
    main()
