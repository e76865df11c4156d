import typing

import pytest
import torch
from torch import nn

from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.policy import PRECISIONS, Policy
from amp_zoo.runs.config import PrecisionConfig

CPU = torch.device("cpu")
ON_A_CPU = [name for name in PRECISIONS if name != "tf32"]


def test_the_config_offers_each_precision():
    assert typing.get_args(PrecisionConfig.model_fields["name"].annotation) == tuple(PRECISIONS)


@pytest.mark.parametrize(
    ("name", "backend", "dtypes"),
    [
        ("fp32", "native", ["float32", "float32", "float32", "float32"]),
        ("amp", "emulated", ["float16", "float32", "float32", "float32"]),
        ("amp_bf16", "emulated", ["bfloat16", "float32", "float32", "float32"]),
        ("amp_naive", "emulated", ["float16", "float16", "float32", "float32"]),
        ("half", "emulated", ["float16", "float16", "float16", "float16"]),
    ],
)
def test_dtypes_of_a_free_layer_the_tasks_set_the_users_set_and_the_weights(name, backend, dtypes):
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    policy = Policy(name, CPU, keep_fp32=["2"])
    with policy.applied_to(model, ["1"]), policy.autocast():
        x = policy.cast_inputs(torch.ones(2))
        found = [*(layer(x).dtype for layer in model), model[0].weight.dtype]
    assert found == [getattr(torch, dtype) for dtype in dtypes]
    assert policy.backend == backend
    assert not emulation.is_on


@pytest.mark.parametrize("name", ON_A_CPU)
def test_an_unmatched_pattern_is_an_error_in_every_precision(name):
    with pytest.raises(UserError, match="'nothing' matches no module"):
        Policy(name, CPU, keep_fp32=["nothing"]).applied_to(nn.Linear(1, 1), []).__enter__()


def test_the_native_backend_is_stock_autocast_even_after_amp_zoo_autocast():
    emulation.switch(True)
    policy = Policy("amp", CPU, backend="native")
    with policy.applied_to(nn.Linear(1, 1), []), policy.autocast():
        assert torch.ones(2).half().exp().dtype == torch.float16
    assert emulation.is_on


def test_fp32_is_strict_and_puts_the_flags_back():
    assert torch.backends.cudnn.allow_tf32
    with Policy("fp32", CPU).applied_to(nn.Linear(1, 1), []):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("name", "device", "backend", "message"),
    [
        ("tf32", "cpu", "auto", "needs a CUDA GPU"),
        ("tf32", "cuda", "auto", "compute capability 8.0"),
        ("amp_bf16", "cuda", "auto", "compute capability 8.0"),
        ("amp", "cuda", "emulated", "on a CPU only"),
        ("amp", "meta", "auto", "no autocast on meta"),
    ],
)
def test_what_the_device_lacks_is_refused(name, device, backend, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(UserError, match=message):
        Policy(name, torch.device(device), backend)
