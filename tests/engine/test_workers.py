import os
import resource
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amp_zoo.distributed.signals import StopRequest
from amp_zoo.engine.inference import Inference
from amp_zoo.engine.support.hashing import batch_fingerprint
from amp_zoo.engine.support.workers import count_workers
from amp_zoo.errors import UserError
from amp_zoo.precision.policy import Policy
from tests.engine.toys import Classifier, NoisyImages, fit
from tests.helpers import read_checkpoint


@pytest.mark.parametrize(
    ("cores", "ranks", "workers"), [(1, 1, 1), (6, 1, 5), (16, 4, 3), (96, 1, 8)]
)
def test_workers_follow_the_cores_that_the_process_may_use(cores, ranks, workers, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert count_workers(None, torch.device("cuda")) == workers
    assert count_workers(None, torch.device("cpu")) == 0
    assert count_workers(2, torch.device("cuda")) == 2


@pytest.mark.parametrize("collate", [Classifier.collate, list], ids=["stacked", "listed"])
def test_full_shared_memory_fails_the_run_with_the_cure(collate):
    class NoRoom(NoisyImages):
        def __getitem__(self, index):
            # In the worker, files cannot grow, and its shared memory is a file.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))
            return super().__getitem__(index)

    task = Classifier()
    task.train_data, task.validation_data, task.collate = lambda stage: NoRoom(), tuple, collate
    assert "--shm-size" in fit(task, workers=1)["failure"]["message"]


@given(st.integers(0, 2**16 - 1), st.integers(0, 7))
def test_any_one_bit_changes_a_batchs_fingerprint(position, bit):
    batch = torch.arange(2**16).to(torch.uint8)
    changed = batch.clone()
    changed[position] ^= 1 << bit
    assert batch_fingerprint(batch.clone()) == batch_fingerprint(batch)
    assert batch_fingerprint(changed) != batch_fingerprint(batch)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pass_over_samples_meets_each_once_and_finishes_them_first(workers, shuffle):
    task = Classifier()
    task.after_transfer = lambda batch: 2 * batch
    infer = Inference(task, Policy("fp32", torch.device("cpu")), lambda: None, workers)
    results = list(infer.over(range(7), lambda batch: batch + 1, 3, shuffle))
    assert list(map(len, results)) == [3, 3, 1]
    values = torch.cat(results).tolist()
    assert sorted(values) == [1, 3, 5, 7, 9, 11, 13]
    assert (values != sorted(values)) == shuffle


def test_cuda_graphs_are_refused_on_a_cpu():
    with pytest.raises(UserError, match="needs a CUDA GPU"):
        fit(Classifier(), cuda_graphs=True)


@pytest.mark.parametrize("under_submitit", [False, True])
def test_sigusr2_saves_and_then_lets_submitit_requeue_but_leaves_a_users_handler_alone(
    under_submitit, monkeypatch
):
    if under_submitit:
        monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    task, saved_steps = Classifier(), []
    task.after_step = lambda progress: progress.step == 4 and signal.raise_signal(signal.SIGUSR2)
    before = signal.signal(
        signal.SIGUSR2, lambda *_: saved_steps.append(read_checkpoint("run")["state"]["steps"])
    )
    try:
        summary = fit(task, checkpoint_every=3)
    finally:
        signal.signal(signal.SIGUSR2, before)
    expected = ("interrupted", [5]) if under_submitit else ("finished", [3])
    assert (summary["status"], saved_steps) == expected


@pytest.mark.parametrize(
    ("names", "requeues"), [("SIGUSR2 SIGTERM", 1), ("SIGTERM SIGUSR2", 1), ("SIGTERM", 0)]
)
def test_a_pre_emption_is_requeued_in_either_order_of_its_signals(names, requeues, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    requeued = []
    before = signal.signal(signal.SIGUSR2, lambda *_: requeued.append(True))
    try:
        with StopRequest().listening():
            for name in names.split():
                signal.raise_signal(signal.Signals[name])
            assert not requeued  # the run is not saved yet
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert len(requeued) == requeues
