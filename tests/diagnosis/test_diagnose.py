import copy
import inspect
import json
import random
import re
import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_zoo
from amp_zoo.precision.cpu.emulation import emulation
from tests.diagnosis import models
from tests.helpers import assert_identical, job


def overflowing():
    return models.around(models.rms_norm, gain=3000.0)


def test_a_finding_gives_the_users_line_the_op_and_the_values():
    (finding,) = amp_zoo.diagnose(*overflowing()).findings
    line = inspect.getsourcelines(models.rms_norm)[1] + 1
    assert (finding.module, finding.kind, finding.op) == ("suspect", "overflow", "mul")
    assert finding.location.endswith(f"models.py:{line}")
    assert "x * x" in finding.source
    assert "65504" in finding.detail


def test_the_printed_cure_can_be_pasted():
    model, loss_fn = models.classifying(
        nn.Sequential(models.mlp(16, 32, 3000.0), models.Apply(models.rms_norm), models.mlp(32, 4))
    )
    report = amp_zoo.diagnose(model, loss_fn)
    lines = dict(re.findall(r"(Hydra|Python): +(.*)", str(report)))
    assert job(*shlex.split(lines["Hydra"])).config.precision.keep_fp32 == ("1",)
    names = {"amp_zoo": amp_zoo, "torch": torch, "model": model, "loss_fn": loss_fn}
    wanted = loss_fn(model)
    exec(f"{lines['Python']} loss = loss_fn(model)", names)
    torch.testing.assert_close(names["loss"], wanted, rtol=1e-3, atol=0)
    assert "amp_bf16" in str(report)
    assert report.half_flops_share == 1


def test_the_table_answers_why_the_loss_is_float32():
    x = torch.full((4, 8), 2.0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Softmax(1))
    nn.init.constant_(model[0].weight, 4.0)
    report = amp_zoo.diagnose(model, lambda model: F.mse_loss(model(x), torch.eye(4, 8)))
    linear, softmax = (row for row in report.modules if row.module)
    assert (linear.inputs, linear.outputs, linear.weights) == (["fp32"], ["fp16"], ["fp32"])
    assert (linear.highest, linear.headroom) == (64, 65504 / 64)
    assert (softmax.inputs, softmax.outputs) == (["fp16"], ["fp32"])
    assert "mm" in report.table().splitlines()[2]
    assert "100.0% of the FLOPs run in fp16, and the loss is fp32" in " ".join(str(report).split())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["healthy"] is True


def test_a_model_that_is_broken_in_fp32_is_called_that():
    report = amp_zoo.diagnose(*models.around(lambda _, x: x.log()))
    assert (report.status, report.healthy, report.findings) == ("broken_in_fp32", False, [])


@pytest.mark.parametrize(("factor", "is_above"), [(1e9, False), (1e-9, True)])
def test_needing_another_loss_scale_is_no_fault(factor, is_above):
    model, loss_fn = models.classifying(models.mlp(16, 4))
    report = amp_zoo.diagnose(model, lambda model: factor * loss_fn(model))
    assert (report.status, report.healthy, report.findings) == ("needs_loss_scale", True, [])
    assert report.loss_scale > 65536 if is_above else report.loss_scale < 1


def test_a_fault_outside_any_module_gets_its_line_and_advice():
    model, x = models.mlp(16, 4, gain=3000.0), torch.randn(8, 16)

    def loss_fn(model):
        y = model(x)
        return (y * y).mean() / 1e6

    report = amp_zoo.diagnose(model, loss_fn)
    assert [(x.module, x.source) for x in report.findings] == [
        (None, "return (y * y).mean() / 1e6")
    ]
    assert report.keep_fp32 == ["2"]  # the layer that feeds it
    assert "enabled=False" in " ".join(report.notes)


def everything(model):
    return copy.deepcopy(
        {
            "tensors": [model.state_dict(), [x.grad for x in model.parameters()]],
            "generators": [torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]],
            "modes": [x.training for x in model.modules()],
            "hooks": [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.modules()],
            "flags": [emulation.is_on, torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()],
        }
    )


@pytest.mark.parametrize("fails_at", [None, 1, 4, 7])
def test_it_leaves_no_trace(fails_at):
    model, plain_loss = overflowing()
    model.back = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.1), model.back)
    model.front.eval()
    plain_loss(model).backward()
    model.back[0].weight.grad = None
    before, calls = everything(model), []

    def loss_fn(model):
        calls.append(random.random() + np.random.rand())
        loss = plain_loss(model.train())
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return loss

    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            amp_zoo.diagnose(model, loss_fn, keep_fp32=["back"])
    else:
        assert not amp_zoo.diagnose(model, loss_fn, keep_fp32=["back"]).healthy
    assert_identical(everything(model), before)
    assert len(set(calls)) == 1
