"""How often a run is scored, and what it says of its scores."""

import itertools
import logging
import types

import pytest
import torch

import amp_zoo
from amp_zoo.engine.stages import evaluation_period
from amp_zoo.runs import progress
from amp_zoo.runs.config import TrainerConfig
from tests.helpers import build_task, read_metrics, write_video


class Mean(amp_zoo.Task):
    primary_metric = "error"

    def __init__(self, target):
        super().__init__()
        self.mean, self.target = torch.nn.Parameter(torch.zeros(())), target

    def train_data(self, stage):
        return torch.ones(8)

    def validation_data(self):
        return torch.full((3,), self.target)

    def optimizers(self, stage):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def losses(self, batch, progress):
        return (batch - self.mean).square().mean()

    def forward(self, batch):
        return self.mean

    def measure(self, batch, outputs):
        return (batch - outputs).abs().mean()


def fit(target=1.0, **options):
    return amp_zoo.Trainer(Mean(target), "run", precision="fp32", device="cpu", **options).fit()


@pytest.mark.parametrize(("target", "is_warned"), [(1.0, False), (-1.0, True)])
def test_a_run_that_ends_no_better_than_it_began_says_so(target, is_warned, capsys):
    fit(target, steps=2)
    warning = "no better than it began: error went from 1 to 1.36"
    assert (warning in capsys.readouterr().err) == is_warned


def test_null_scores_about_ten_times_unless_that_would_cost_too_much():
    fit(steps=90, eval_every=None)
    assert [x["step"] for x in read_metrics("run") if "metrics/error" in x] == [0, 40, 80, 90]
    options = TrainerConfig(eval_every=None, batch_size=2)
    assert evaluation_period(options, steps=800, scored=23, rank_count=1) == 80
    assert evaluation_period(options, steps=800, scored=5000, rank_count=1) > 800


def test_whole_frames_are_scored_less_often_than_crops():
    write_video("clip.mp4", torch.zeros(24, 3, 128, 256, dtype=torch.uint8))
    task = build_task("data=video", "data.root=clip.mp4", "data.crop=[32,32]")
    assert task.validation_data().cost == 16


def test_slow_scoring_shows_its_progress(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    clock = itertools.count(step=20)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    fit(steps=1)
    assert "scoring 2/3  0:00:20 left" in caplog.text
