import pytest
import torch
from torch import nn

import amp_zoo
from tests.diagnosis import models
from tests.diagnosis.models import BF16, FP16
from tests.diagnosis.zoo import ZOO

QUICK = {
    ("resnet18", BF16),
    ("vit_tiny", FP16),
    ("shufflenet_v2_x0_5", BF16),
    ("faster_rcnn", BF16),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) in QUICK else pytest.mark.learning)
        for name in ZOO
        for dtype in (FP16, BF16)
    ],
    ids=str,
)
def test_no_alarm_on_models_that_others_wrote(name, dtype):
    report = amp_zoo.diagnose(*ZOO[name](), dtype)
    assert (report.healthy, report.findings, report.keep_fp32) == (True, [], []), report
    assert report.passes <= 8


def channel_norm(_, x):
    x = 150 * x
    return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6)


PLANTED = {
    "silent_overflow": (FP16, "overflow", channel_norm),
    "nan_gradient": (FP16, "nan_gradient", lambda _, x: (x * x + 1e-12).sqrt()),
    "silent_rounding": (BF16, "rounding", lambda _, x: (x + 600) - 600),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.learning) for x in PLANTED] + ["dtype_error"]
)
def test_a_fault_planted_in_a_resnet50_is_found_in_25_passes(name):
    mixed = (FP16, "dtype_error", lambda _, x: torch.lerp(x, torch.zeros(()).expand_as(x), 0.1))
    dtype, kind, function = PLANTED.get(name, mixed)
    model, loss_fn = ZOO["resnet50"]()
    model.layer2[1] = nn.Sequential(model.layer2[1], models.Apply(function))
    calls = []
    report = amp_zoo.diagnose(model, lambda model: calls.append(1) or loss_fn(model), dtype)
    assert [(x.module, x.kind) for x in report.findings] == [("layer2.1.1", kind)], report
    assert (report.keep_fp32, report.cured) == (["layer2.1.1"], True)
    assert report.passes == len(calls) <= 25
