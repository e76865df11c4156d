import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from amp_zoo.precision.emulation import emulation
from amp_zoo.precision.policy import supports_bf16

CUDA = torch.device("cuda")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cuda") and "bf16" in item.name and not supports_bf16(CUDA):
        pytest.skip("needs a GPU with bf16")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, without emulation and, if quick, offline."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("learning"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    torch.manual_seed(0)
    yield
    emulation.switch(False)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AMP_ZOO_TEST_DATA"):
        pytest.skip("AMP_ZOO_TEST_DATA does not name a folder of real sample data")
    return Path(os.environ["AMP_ZOO_TEST_DATA"])
