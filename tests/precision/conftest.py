import pytest
import torch

from amp_zoo.precision.torch_private import compiler


@pytest.fixture
def fresh_compiler_setting(monkeypatch):
    """Give `backward_pass_autocast` its state in a new process, whatever sets other tests left."""
    setting = torch._functorch.config._config["backward_pass_autocast"]
    monkeypatch.setattr(setting, "default", "same_as_forward")
    monkeypatch.setattr(compiler, "_backward_autocast", compiler._BackwardAutocast())
    with torch._functorch.config.patch(backward_pass_autocast="same_as_forward"):
        yield
