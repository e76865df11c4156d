from pathlib import Path

import pytest
import torch
from torch import nn

import amp_zoo
from amp_zoo.precision.early_warnings import Headroom
from amp_zoo.precision.stalling import StepHistory
from tests.engine.toys import Classifier, fit


class Growing(amp_zoo.Task):
    """Its layer's output grows by a tenth in each step, and passes 65504 at about step 110."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.layer.weight)

    def train_data(self, stage):
        return torch.ones(8, 1)

    def optimizers(self, stage):
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def losses(self, batch, progress):
        size = 2 * 1.1**progress.step
        return (self.layer(batch * size).float() / size).mean()


def test_shrinking_headroom_is_in_the_log_and_the_summary_before_the_first_nan():
    summary = fit(Growing(), "run", steps=115, precision={"name": "amp", "initial_scale": 1.0})
    (warning,) = summary["early_warnings"]
    assert "headroom of layer" in warning["text"] and summary["skipped_steps"] > 0
    assert 65504 / 8 < 2 * 1.1 ** warning["step"] < 65504
    assert warning["text"] in Path("run/run.log").read_text()


def test_a_healthy_run_gets_no_warning_and_keeps_no_hook():
    task = Classifier()
    assert fit(task, "run", precision={"name": "amp"})["early_warnings"] == []
    assert not any(module._forward_hooks for module in task.modules())


def warnings_over(steps):
    """Follow a loss scale from 65536 through steps that are applied (.) or skipped (x)."""
    history, scale, warnings = StepHistory(), 2.0**16, []
    for step in steps:
        history.add(scale, step == ".")
        warnings += filter(None, [history.sinking_warning(), history.skipping_warning()])
        scale /= 1 if step == "." else 2
    return " ".join(warnings)


@pytest.mark.parametrize("start", ["xxxxxxxxxxxxxx", ".xxxx", ".xxxxxxxx", "..xx.xxx..x.x...x"])
def test_the_first_descent_is_no_warning_though_steps_in_it_are_applied(start):
    assert warnings_over(start + "." * 30) == ""


def test_a_scale_is_sinking_only_after_it_has_worked_higher_up():
    assert "sunk" not in warnings_over("." * 10 + "x" * 5)
    assert "sunk from 65536 to 2048" in warnings_over("." * 10 + "x" * 6)
    assert "sunk from 65536 to 0.5" in warnings_over("." + "x" * 18)


def test_skips_that_go_on_after_the_first_descent_are_a_warning():
    assert "4 of the last 17 steps were skipped" in warnings_over(".x" * 13)


def test_a_large_output_that_does_not_grow_and_a_mask_are_no_warning():
    headroom, large, mask = Headroom(1, repr), nn.Identity(), nn.Identity()
    for step in range(5):
        assert headroom.begin_step(step)
        headroom.see(large, torch.full((2,), 30000.0).half())
        headroom.see(mask, torch.tensor([1.0, -65504.0 * (step > 2)]).half())
        assert headroom.warning() is None
