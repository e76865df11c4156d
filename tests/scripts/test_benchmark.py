import copy
import subprocess
import types

import pytest
import torch

from amp_zoo.errors import UserError
from benchmarks import ROOT, loading, measures
from benchmarks.contenders import Plain
from benchmarks.workloads import Workload


class Line(torch.nn.Module):
    """Stands in for a task's `losses`, and compiles in a moment."""

    def __init__(self, task, reads_the_step=False):
        super().__init__()
        self.weight, self.reads_the_step = next(task.parameters()), reads_the_step

    def forward(self, batch, progress):
        factor = 2 if self.reads_the_step and progress.step == 2 else 1
        return {"size": factor * self.weight.square().mean()}


@pytest.fixture(scope="module")
def flow():
    return Workload.build("optic_flow", ["task=optic_flow", "trainer.batch_size=1"], "cpu", 2)


def compiled_times(flow, monkeypatch, backend, reads_the_step=False):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: stock(f, backend=backend))
    workload = copy.deepcopy(flow)
    task = workload.task
    vars(task)["losses"] = Line(task, reads_the_step).forward
    task.compiled_modules, task.compiled_methods = (), ("losses",)
    return measures.compiled_times(workload, rounds=2)


def test_the_compiled_step_is_raced_against_the_plain_loop(flow, monkeypatch):
    times, _ = compiled_times(flow, monkeypatch, "eager")
    assert list(measures.ratios_in(times)) == ["compiled_versus_plain"]
    assert len(times["compiled"]) == 2


def test_a_fallback_is_not_timed_as_compiled(flow, monkeypatch):
    with pytest.raises(RuntimeError, match="ran uncompiled"):
        compiled_times(flow, monkeypatch, lambda graph, inputs: 1 / 0)


def test_recompiling_fails_the_measurement(flow, monkeypatch):
    with pytest.raises(RuntimeError, match="compiled again"):
        compiled_times(flow, monkeypatch, "eager", reads_the_step=True)


def test_the_plain_loop_counts_the_steps_that_its_scaler_skips(flow):
    plain = Plain(flow, amp=False, tuned=False)
    plain.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    plain.step(0)
    assert plain.skipped_steps == 0
    plain.parameters[0].register_hook(lambda gradient: gradient * torch.inf)
    plain.step(1)
    assert plain.skipped_steps == 1


@pytest.fixture
def git():
    if subprocess.run("git rev-parse HEAD", shell=True, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs git, and a checkout of it")


@pytest.mark.learning  # it starts a process for each revision
def test_loading_is_measured_beside_another_revision(git):
    ((name, costs),) = loading.loading_costs(["keypoint_rcnn"], rounds=1, against="HEAD")
    assert name == "coco_keypoint"
    assert costs["ours"]["samples"] == 2
    assert costs["ratio"] == costs["ours"]["seconds"] / costs["against"]["seconds"]
    assert costs["ours"]["bytes"] >= 2 * 3 * 640 * 427  # two images, at least as large as stored


def test_a_larger_batch_does_not_count_as_slower_loading():
    def probe(seconds, samples):
        cost = {"seconds": seconds, "bytes": 1, "samples": samples}
        return types.SimpleNamespace(next_batch=lambda recipe=None: cost)

    probes = {"ours": probe(seconds=2, samples=4), "against": probe(seconds=1, samples=1)}
    assert loading.compare_probes(probes, [], rounds=2)["ratio"] == 0.5


def test_an_unknown_revision_is_refused(git, tmp_path):
    with pytest.raises(UserError, match="--against no-such-revision: "):
        loading.export_revision("no-such-revision", tmp_path / "tree")
