"""`amp_zoo.watch` changes no result, and leaves the process as it found it."""

import gc
import random
import shutil
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_zoo
from amp_zoo.check.rules.scaling import Scaling
from tests.check.helpers import (
    CPU_PRELUDE,
    NORM,
    check_script,
    compared_the_model,
    watch_script,
    write,
)
from tests.helpers import DEVICES, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:amp_zoo. :RuntimeWarning")


class Momentum(nn.Module):
    """Has all that a replay could disturb: statistics, dropout, a counter and a moving teacher."""

    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3))
        self.teacher = nn.Linear(8, 16).requires_grad_(False)
        self.head = nn.utils.spectral_norm(nn.Linear(16, 16))
        self.calls, self.noise = 0, random.Random(0)

    def forward(self, x):
        global forward_calls
        self.calls += 1
        forward_calls += 1
        x = x + self.noise.random() + noise.random()
        with torch.no_grad():
            self.teacher.weight.lerp_(self.student[0].weight, 0.1)
        return self.head(self.student(x)) - self.teacher(x)


def train(device="cpu", clips_early=False, compile=lambda x: x, steps=6):
    global forward_calls, noise
    forward_calls, noise = 0, np.random.default_rng(0)
    torch.manual_seed(0)
    model, seen = Momentum().to(device), []
    model.head.register_forward_hook(lambda module, args, output: seen.append(None))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler, network = torch.amp.GradScaler(device, init_scale=256.0), compile(model)
    for _ in range(steps):
        x = torch.randn(32, 8).to(device)
        with torch.autocast(device, torch.float16):
            loss = F.dropout(network(x), 0.1).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not clips_early:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        with torch.no_grad(), torch.autocast(device, torch.float16):
            model.eval()(x)
        model.train()
    return model, (model.state_dict(), model.calls, forward_calls, len(seen), torch.rand(3))


@pytest.mark.parametrize("device", DEVICES)
def test_watching_changes_no_result(device):
    with amp_zoo.watch() as watcher:
        _, watched = train(device)
    assert_identical(watched, train(device)[1])
    report = watcher.report
    assert (report.status, report.steps, report.notes) == ("healthy", 6, []), report
    assert report.half_flops_share > 0.9 and not report.emulated


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_is_warned_of_as_it_appears(device):
    with pytest.warns(RuntimeWarning, match="clip_before_unscale") as caught, amp_zoo.watch() as x:
        train(device, clips_early=True, steps=1)
        assert len(caught) == 1 and x.report.findings[0].location.startswith("test_watch.py:")


def test_a_compiled_model_stays_compiled_and_is_diagnosed():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compile_and_train():
        torch.compiler.reset()
        graphs.clear()
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
        network = torch.compile(model, backend=backend, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = network(torch.randn(4, 8)).float().square().mean()
            loss.backward()
            optimizer.step()
        return len(graphs)

    with amp_zoo.watch() as watcher:
        assert compile_and_train() == 1
    assert watcher.report.half_flops_share == 1


def test_a_compiled_step_is_followed_where_it_runs_torchs_ops():
    graphs = []

    def backend(graph, inputs):
        graphs.extend(x for x in graph.graph.nodes if x.name == "linear")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)

        @torch.compile(backend=backend)
        def step(x):
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for _ in range(3):
            step(torch.randn(4, 8))
        return model.state_dict()

    with amp_zoo.watch() as watcher:
        watched = run()
    assert len(graphs) == 1
    torch.testing.assert_close(watched, run())  # the optimiser's step is not compiled with it
    assert (watcher.report.status, watcher.report.steps) == ("healthy", 3), watcher.report
    assert compared_the_model(watcher.report)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_inductors_kernels_are_a_gap_for_watch_and_run_uncompiled_for_the_command():
    code = """
network = torch.compile(nn.Sequential(model[0], Norm(), model[2]))
for _ in range(2):
    step(loss_of(network))
"""
    path, marked = write(NORM + code, prelude=CPU_PRELUDE)
    assert [x.location for x in check_script(path, emulate=False)[0].findings] == marked
    report, _ = watch_script(path, emulate=False)
    assert report.status == "not_checked" and "it is compiled" in report.reason, report


def attributes():
    owners = [torch, torch.Tensor, torch.cuda, torch.autograd, torch.autocast, torch.distributed]
    owners += [nn.Module, torch.amp.GradScaler, torch.optim.Optimizer, torch.autograd.Function]
    owners += [
        torch.optim.lr_scheduler.LRScheduler,
        torch.utils.data.dataloader._BaseDataLoaderIter,
    ]
    return [dict(vars(x)) for x in owners]


@pytest.mark.parametrize("emulate", [False, True])
def test_it_leaves_the_process_as_it_found_it_also_after_an_error(emulate):
    with amp_zoo.watch(emulate=emulate):  # torch imports more of itself on first use
        train()
    before, filters = attributes(), list(warnings.filters)
    with pytest.raises(KeyError), amp_zoo.watch(emulate=emulate, fix=True) as watcher:
        model = weakref.ref(train()[0])
        raise KeyError
    gc.collect()
    assert attributes() == before and warnings.filters == filters
    assert torch._C._len_torch_function_stack() == 0 and model() is None
    train()
    assert watcher.report.steps == 6 and watcher.report.status == "not_checked"


def test_a_diagnosis_inside_is_not_taken_for_training():
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    with amp_zoo.watch() as watcher:
        assert amp_zoo.diagnose(model, lambda model: model(x).square().mean()).healthy
    assert "no backward pass" in watcher.report.reason


def test_an_error_in_a_rule_is_a_gap_and_never_reaches_the_script(monkeypatch):
    monkeypatch.setattr(Scaling, "before_op", lambda *_: 1 / 0)
    with amp_zoo.watch() as watcher:
        train()
    assert (watcher.report.status, watcher.report.steps) == ("not_checked", 6)
    assert "ZeroDivisionError" in watcher.report.not_checked[0]


def test_waiting_for_data_is_a_note(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def slow_batch(samples):
        clock[0] += 1
        return torch.randn(4, 8)

    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with amp_zoo.watch() as watcher:
        for x in torch.utils.data.DataLoader(range(8), collate_fn=slow_batch):
            model(x).mean().backward()
            clock[0] += 1
            optimizer.step()
    assert any("waited for data 50% of the time" in note for note in watcher.report.notes)


@pytest.mark.standin
def test_a_card_without_tensor_cores_is_a_note(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (6, 1))
    with amp_zoo.watch() as watcher:
        train("cuda")
    assert watcher.report.healthy and "no tensor cores" in watcher.report.notes[0]
