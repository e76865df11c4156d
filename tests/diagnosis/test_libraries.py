"""The diagnoser on real libraries' models. They need the `libraries` extra."""

import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_zoo

FOLDER = Path(os.environ.get("AMP_ZOO_TEST_LIBRARY_CASES", "unset")).resolve()
ANSWERS = json.loads((FOLDER / "answers.json").read_text()) if FOLDER.is_dir() else {}


def downloads(name):
    return "from_pretrained" in (FOLDER / f"{name}.py").read_text()


@pytest.mark.skipif(not ANSWERS, reason="AMP_ZOO_TEST_LIBRARY_CASES names no folder of cases")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.learning if downloads(x) else pytest.mark.slow)
        for x in ANSWERS
    ]
    or [None],
)
def test_cases_from_libraries(name):
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    answer = ANSWERS[name]
    report = amp_zoo.diagnose(*module.build(), getattr(torch, answer["dtype"]))
    assert (report.healthy, bool(report.findings)) == (not answer["faulty"], answer["faulty"])
    assert all(x.kind in answer["kinds"] for x in report.findings), report
    assert report.passes <= (25 if answer["faulty"] else 8)
    if answer["modules"]:  # else the fault lies in loss_fn, or its place is not known
        assert sorted(x.module for x in report.findings) == sorted(answer["modules"]), report
        assert report.cured


def test_a_diffusers_model_keeps_its_config_and_gets_no_hooks_or_gradients():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(block_out_channels=[32], layers_per_block=1, **blocks)
    config, noise = dict(model.config), torch.randn(2, 3, 8, 8)
    report = amp_zoo.diagnose(model, lambda model: F.mse_loss(model(noise, 7).sample, noise))
    assert report.healthy
    assert dict(model.config) == config
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    assert all(x.grad is None for x in model.parameters())


def test_kornias_hsv_gets_no_nan_that_a_plain_pass_lacks():
    kornia = pytest.importorskip("kornia")
    model, image = nn.Conv2d(3, 3, 1), torch.rand(1, 3, 32, 32)
    with torch.no_grad():  # a prediction that is nearly grey, so that bf16 makes channels equal
        model.weight *= 0.1
        model.bias.zero_()

    def loss_fn(model):
        return F.mse_loss(kornia.color.rgb_to_hsv(model(image).sigmoid()), image)

    with amp_zoo.autocast(model, torch.bfloat16):
        loss = loss_fn(model)
    loss.backward()
    assert model.weight.grad.isfinite().all()
    assert amp_zoo.diagnose(model, loss_fn, torch.bfloat16).gradient_error is not None
