"""A torch scheduler that a task steps in `after_step`."""

import signal

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.engine.toys import Classifier, fit
from tests.helpers import read_board


class Halving(lr_scheduler.LRScheduler):
    """Holds a function and a NumPy number, neither of which a checkpoint can."""

    def __init__(self, optimizer):
        self.shape, self.rate = lambda step: 0.5**step, np.float64(0.1)
        super().__init__(optimizer)

    def get_lr(self):
        return [float(self.rate * self.shape(self.last_epoch))]


SCHEDULERS = {
    "step": lambda x: lr_scheduler.StepLR(x, 2, 0.5),
    "multi_step": lambda x: lr_scheduler.MultiStepLR(x, [2, 7]),
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda step: 1 / (1 + step)),
    "one_cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=10),
    "sequential": lambda x: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x, 0.1, 1, 6), lr_scheduler.CosineAnnealingLR(x, 4)], [6]
    ),
    "own": Halving,
}


class Scheduled(Classifier):
    def __init__(self, build, stop_after=None, in_a_list=False):
        super().__init__()
        self.build, self.stop_after, self.in_a_list = build, stop_after, in_a_list

    def learning_rate_factor(self, progress):
        return 1.0

    def optimizers(self, stage):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = self.build(optimizer)
        self.scheduler = [scheduler] if self.in_a_list else scheduler
        self.step_scheduler = scheduler.step
        return optimizer

    def after_step(self, progress):
        self.step_scheduler()
        if progress.step == self.stop_after:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("in_a_list", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_it_is_obeyed_and_resumed_exactly(name, in_a_list, capsys):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9), []
    scheduler = SCHEDULERS[name](optimizer)
    for _ in range(9):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()

    options, used = {"precision": "fp32", "log_every": 1}, []
    hook = register_optimizer_step_pre_hook(lambda x, *_: used.append(x.param_groups[0]["lr"]))
    try:
        unbroken = fit(Scheduled(SCHEDULERS[name]), "unbroken", **options)
    finally:
        hook.remove()
    assert used == expected
    logged = [x.value for x in read_board("unbroken").Scalars("learning_rate/model")]
    assert logged == pytest.approx(expected)

    assert fit(Scheduled(SCHEDULERS[name], 4, in_a_list), **options)["steps"] == 5
    resumed = fit(Scheduled(SCHEDULERS[name], None, in_a_list), **options)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    # Nine steps need not help. Any other warning is torch's or ours, about the scheduler.
    assert [x for x in capsys.readouterr().err.splitlines() if "no better than" not in x] == []


def test_the_tasks_own_factor_multiplies_the_schedulers_rate():
    task = Scheduled(SCHEDULERS["step"])
    task.learning_rate_factor = lambda progress: 0.1
    fit(task, precision="fp32", steps=3, log_every=1)
    logged = [x.value for x in read_board("run").Scalars("learning_rate/model")]
    assert logged == pytest.approx([0.01, 0.01, 0.005])


def test_a_scheduler_that_cannot_be_found_is_a_warning_on_resume(capsys):
    class Hidden(Scheduled):
        def optimizers(self, stage):
            optimizer = super().optimizers(stage)
            del self.scheduler
            return optimizer

    fit(Hidden(SCHEDULERS["step"], 4), precision="fp32")
    fit(Hidden(SCHEDULERS["step"]), precision="fp32")
    assert "an attribute of the task" in capsys.readouterr().err


def test_a_scheduler_in_a_submodule_is_resumed():
    class Nested(Scheduled):
        def optimizers(self, stage):
            optimizer = super().optimizers(stage)
            self.head.scheduler = vars(self).pop("scheduler")
            return optimizer

    def late(optimizer):
        return lr_scheduler.StepLR(optimizer, 6)

    fit(Nested(late, 4), precision="fp32")
    resumed, unbroken = (fit(Nested(late), name, precision="fp32") for name in ("run", "unbroken"))
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


def test_on_resume_unscheduled_settings_follow_the_task_and_a_changed_scheduler_warns(capsys):
    def changed(optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.5
        return lr_scheduler.StepLR(optimizer, 3, 0.5)

    fit(Scheduled(SCHEDULERS["step"], 4), precision="fp32")
    fit(task := Scheduled(changed), precision="fp32")
    assert task.scheduler.optimizer.param_groups[0]["weight_decay"] == 0.5
    assert "goes on with its stored ones" in capsys.readouterr().err
