import os
from pathlib import Path

import pytest
import torch

from amp_zoo.errors import UserError
from amp_zoo.precision.devices import find_device, warn_if_no_tensor_cores
from tests.engine.toys import Classifier, fit


@pytest.fixture
def card_with_an_old_driver(monkeypatch, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3090, 535.183.01'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "cuda"), ("cdua", "mean 'cuda'")])
def test_a_missing_device_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        find_device(name)


def test_a_card_that_torch_cannot_use_is_named_with_the_cure(card_with_an_old_driver, capsys):
    assert fit(Classifier(), device="auto", steps=1)["backend"] == "emulated"
    for text in (capsys.readouterr().err, Path("run/run.log").read_text()):
        for words in ("THE GPU IS NOT USED", "RTX 3090 (driver 535", "driver 580", "AMP_ZOO_TORCH"):
            assert words in text
    with pytest.raises(UserError, match=r"RTX 3090.*AMP_ZOO_TORCH"):
        find_device("cuda")


def test_a_card_that_the_user_has_hidden_or_declined_is_not_mentioned(
    card_with_an_old_driver, monkeypatch, caplog
):
    find_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_device("auto").type == "cpu"
    assert caplog.messages == []


@pytest.mark.cuda
def test_a_card_that_torch_has_no_kernels_for_is_not_chosen(monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    assert find_device("auto").type == "cuda"
    monkeypatch.setattr(torch, "ones", fail)
    assert find_device("auto").type == "cpu"
    assert "no kernels for this" in caplog.text
    with pytest.raises(UserError, match=r"no kernels.*AMP_ZOO_TORCH"):
        find_device("cuda")


@pytest.mark.parametrize(
    ("name", "capability", "has_tensor_cores"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), False),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), False),
        ("NVIDIA T1000", (7, 5), False),
        ("Tesla V100-SXM2-16GB", (7, 0), True),
        ("Tesla T4", (7, 5), True),
        ("NVIDIA RTX A2000", (8, 6), True),
    ],
)
def test_a_card_without_tensor_cores_gets_a_warning(
    name, capability, has_tensor_cores, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    warn_if_no_tensor_cores(torch.device("cuda"))
    assert ("no tensor cores" in caplog.text) != has_tensor_cores
