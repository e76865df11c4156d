import sys

import pytest
import torch.distributed as dist


@pytest.fixture
def one_rank(monkeypatch):
    """Let a script start a process group in the tests' own process, and end it afterwards."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch puts the rank before each line
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
