import gc
import importlib
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.devices import supports_bf16

CUDA = torch.device("cuda")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


# The module is there only if tests/standin is on PYTHONPATH.
standin = sys.modules.get("standin")
# Sparse tensors, RNN cells and attention call into CUDA's libraries, past the stand-in.
BEYOND_THE_STAND_IN = re.compile(r"sparse|recurrence|gru_cell|lstm_cell|scaled_dot_product")


def pytest_configure(config):
    """Hide the GPU unless `-m cuda` asks for it, as the other tests are of a machine with none."""
    if "cuda" not in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    on_stand_in = standin is not None and standin.library is not None
    if item.get_closest_marker("standin") and not on_stand_in:
        pytest.skip(standin.obstacle() if standin else "needs the stand-in: scripts/test --standin")
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip(standin.obstacle() if standin else "needs a GPU and -m cuda, or --standin")
    if "bf16" in item.name and not supports_bf16(CUDA):
        pytest.skip("needs a GPU with bf16")
    if on_stand_in and item.get_closest_marker("cuda").kwargs.get("real"):
        pytest.skip("needs CUDA's own kernels")
    if on_stand_in and BEYOND_THE_STAND_IN.search(item.name):
        pytest.skip("the stand-in does not run this op")


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Keep collections off all that is imported. A sweep has one for each job, of half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, without emulation and, if quick, offline."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "XDG_STATE_HOME", f"{tmp_path}-state"
    )  # where a check keeps what it sets aside
    if not request.node.get_closest_marker("learning"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    torch.manual_seed(0)
    yield
    emulation.switch(False)
    # Inside an autocast block that was never left, later tests would get stale half weights.
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


@pytest.fixture
def write_mine(tmp_path, monkeypatch):
    """Return a function that writes a user's `mine.py`, which no later test will see."""

    def write(source, folder=tmp_path):
        sys.modules.pop("mine", None)
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("mine", None)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AMP_ZOO_TEST_DATA"):
        pytest.skip("AMP_ZOO_TEST_DATA does not name a folder of real sample data")
    return Path(os.environ["AMP_ZOO_TEST_DATA"]).resolve()  # as the config does
