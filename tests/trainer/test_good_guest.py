"""`Trainer` in a user's own process, with a task as a user would write it."""

import errno
import logging
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import amp_zoo
from tests.engine.toys import Adversarial, Classifier, NoisyImages, fit, nan_gradient
from tests.helpers import DEVICES, read_checkpoint, read_summary


class Line(amp_zoo.Task):
    """Returns a bare optimiser and a bare loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1)

    def train_data(self, stage):
        return torch.linspace(-1, 1, 16)[:, None]

    def optimizers(self, stage):
        return torch.optim.SGD(self.parameters(), lr=0.2)

    def losses(self, batch, progress):
        return (self.net(batch) - 2 * batch).square().mean()


GENTLE_AMP = {"name": "amp", "initial_scale": 64}


@pytest.mark.parametrize("device", DEVICES)
def test_fit_leaves_the_global_generators_as_they_were(device):
    def next_numbers(between):
        task = Classifier()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between(task)
        return random.random(), np.random.rand(), torch.rand(()), torch.rand((), device=device)

    assert next_numbers(lambda task: fit(task, device=device)) == next_numbers(lambda task: None)


def test_tasks_built_in_a_loop_start_from_other_weights():
    runs = [fit(Line(), f"run{seed}", seed=seed, steps=1) for seed in (1, 2, 3)]
    assert len({summary["initial_weights_sha256"] for summary in runs}) == 3


def test_a_bare_loss_and_a_bare_optimiser_train():
    task = Line()
    fit(task, steps=60, precision=GENTLE_AMP)
    assert task.net.weight.item() == pytest.approx(2, abs=0.01)
    assert list(read_checkpoint("run")["optimizers"]) == ["model"]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randn(8, 1))


@pytest.mark.parametrize(
    ("hook", "returned", "advice"),
    [
        ("train_data", DataLoader(range(4)), "Return its data set, `loader.dataset`"),
        ("validation_data", DataLoader(range(4)), r"validation_data\(\) returned a DataLoader"),
        ("train_data", Stream(), "Return a map-style data set"),
        ("train_data", [], "holds no samples"),
        ("optimizers", None, "must return an optimiser"),
    ],
)
def test_what_the_engine_cannot_take_is_refused_with_what_to_return(hook, returned, advice):
    task = Classifier()
    setattr(task, hook, lambda *stage: returned)
    with pytest.raises(amp_zoo.UserError, match=advice):
        fit(task)
    assert not Path("run").exists()


def test_a_loss_that_is_no_scalar_is_named():
    task = Line()
    task.losses = lambda batch, progress: {"fit": task.net(batch)}
    assert "'fit' is of shape (4, 1)" in fit(task)["failure"]["message"]


def test_each_stage_is_begun_and_then_asked_once_for_its_data_and_optimisers():
    task, calls = Adversarial(), []
    for hook in ("begin_stage", "train_data", "optimizers"):

        def noted(stage, *rest, hook=hook):
            calls.append((stage, hook))
            return getattr(Adversarial, hook)(task, stage, *rest)

        setattr(task, hook, noted)
    fit(task)
    hooks = ["begin_stage", "train_data", "optimizers"]
    assert calls == [(stage, hook) for stage in ("first", "second") for hook in hooks]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
@pytest.mark.parametrize("precision", ["fp32", GENTLE_AMP], ids=["fp32", "amp"])
def test_a_loss_may_use_torch_func(precision, transform):
    task = Line()

    def losses(batch, progress):
        slopes = transform(lambda x: task.net(x).float().sum())(batch)
        return (slopes - 3).square().mean()

    task.losses = losses
    fit(task, steps=40, precision=precision)
    assert task.net.weight.item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_buffers_and_gradients_train_skip_and_resume(layout):
    class Graph(Line):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.nodes = nn.Embedding(4, 1, sparse=True)
            self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse(layout=layout))

        def losses(self, batch, progress):
            loss = (self.edges @ self.nodes(torch.arange(4)) - 1).square().mean()
            return nan_gradient(loss) if progress.step == 2 else loss

    options = {"precision": "fp32", "clip_norm": 1.0}
    assert fit(Graph(), steps=5, **options)["skipped_steps"] == 1
    task = Graph()
    resumed = fit(task, steps=90, resume=True, **options)
    assert resumed["weights_sha256"] == fit(Graph(), "whole", steps=90, **options)["weights_sha256"]
    torch.testing.assert_close(task.nodes.weight.data, torch.ones(4, 1), atol=0.01, rtol=0)


@pytest.mark.parametrize("level", [logging.WARNING, logging.INFO])
def test_the_users_root_logger_gets_only_the_levels_that_it_asks_for(level, caplog):
    caplog.set_level(level)
    caplog.handler.setLevel(logging.NOTSET)  # as logging.basicConfig leaves it
    fit(Classifier(), precision={"name": "amp", "keep_fp32": ["body.4", "head"]}, compile=True)
    assert min(record.levelno for record in caplog.records) == level
    assert "After 9 steps" in Path("run/run.log").read_text()
    logger = logging.getLogger("amp_zoo")
    assert (logger.level, logger.handlers, logger.propagate) == (logging.NOTSET, [], True)


def test_a_user_who_captures_warnings_still_does_afterwards():
    logging.captureWarnings(True)
    try:
        capturing = warnings.showwarning
        fit(Line(), steps=1)
        assert warnings.showwarning is capturing
    finally:
        logging.captureWarnings(False)


class OneFileIsText(NoisyImages):
    def __getitem__(self, index):
        if index == 7:
            Path("7.jpg").write_text("not found")
            Image.open("7.jpg")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_users_oserror_is_a_broken_file(workers):
    task = Classifier()
    task.train_data = lambda stage: OneFileIsText()
    message = fit(task, workers=workers)["failure"]["message"]
    assert "7.jpg" in message
    assert "skip_broken_files" in message
    summary = fit(task, resume=True, workers=workers, skip_broken_files=True)
    assert summary["status"] == "finished"
    assert ["7.jpg" in reason for reason in summary["skipped_files"]] == [True]


def test_running_out_of_file_handles_is_no_broken_file():
    class Exhausted(NoisyImages):
        def __getitem__(self, index):
            raise OSError(errno.EMFILE, "Too many open files")

    task = Classifier()
    task.train_data = lambda stage: Exhausted()
    summary = fit(task, skip_broken_files=True)
    assert (summary["status"], summary["skipped_files"]) == ("failed", [])


class Typo(Line):
    def losses(self, batch, progress):
        return self.nett(batch).mean()


def test_a_typo_prints_its_traceback_and_fit_still_returns(capsys):
    assert fit(Typo())["status"] == "failed"
    printed = capsys.readouterr().err
    assert "return self.nett(batch).mean()" in printed
    assert printed.count("Traceback") == 1


@pytest.mark.parametrize(
    ("task", "error", "text"),
    [
        (Typo, AttributeError, "nett"),
        (lambda: Adversarial(dict.fromkeys(range(9), nan_gradient)), RuntimeError, "not finite"),
    ],
)
def test_on_request_a_failure_is_raised_after_the_summary_is_written(task, error, text):
    trainer = amp_zoo.Trainer(task(), "run", precision="fp32", device="cpu", steps=9)
    with pytest.raises(error, match=text):
        trainer.fit(raise_on_failure=True)
    assert read_summary("run")["status"] == "failed"


def test_on_request_ctrl_c_is_raised_after_the_run_is_saved():
    task = Line()
    task.after_step = lambda progress: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        amp_zoo.Trainer(task, "run", precision="fp32", device="cpu").fit(raise_on_failure=True)
    assert read_checkpoint("run")["state"]["steps"] == 1


def test_a_layer_that_begin_stage_froze_is_still_frozen_after_resuming():
    class Freezing(Classifier):
        def begin_stage(self, stage, infer):
            self.head.requires_grad_(False)

    fit(Freezing(), steps=3)
    fit(task := Freezing(), steps=9, resume=True)
    assert torch.equal(task.head.weight, Classifier().head.weight)


def test_the_gradient_of_a_tensor_that_is_no_parameter_is_cleared_too():
    task, free = Line(), torch.zeros((), requires_grad=True)
    task.optimizers = lambda stage: torch.optim.SGD([free], lr=0.1)
    task.losses = lambda batch, progress: 1 * free
    fit(task, precision="fp32", steps=6)
    assert free.item() == pytest.approx(-0.6)


def test_a_used_up_generator_of_parameters_is_named():
    task = Line()
    parameters = task.parameters()
    task.losses = lambda batch, progress: iter([task.Part(task.net(batch).mean(), parameters)])
    assert "used up" in fit(task)["failure"]["message"]


def test_a_bare_measurement_is_the_primary_metric():
    task = Classifier()
    task.measure = lambda batch, outputs: 0.25
    assert fit(task, steps=1)["metrics"] == {"error": 0.25}
