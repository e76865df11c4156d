"""What a GPU brings: attention kernels that only take half, old cards, and graph capture."""

import contextlib
import sys

import pytest
import torch
from torch import nn

import amp_zoo
from tests.check.helpers import (
    CPU_PRELUDE,
    NORM,
    PRELUDE,
    compared_the_model,
    faults_of,
    run_script,
    write,
)
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:amp_zoo. :RuntimeWarning")
standin = sys.modules.get("standin")


def attention_weights(query, key, dropout, seed):
    """Return the softmax, and the factors by which the dropout multiplies it."""
    if query.dtype == torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    weights = (query.double() @ key.double().mT / query.shape[-1] ** 0.5).softmax(-1)
    noise = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed)))
    return weights, (noise >= dropout) / (1 - dropout)


def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    seed = torch.randint(1 << 30, ()) if dropout else torch.tensor(0)
    weights, kept = attention_weights(query, key, dropout, seed)
    output, unused = (weights * kept @ value.double()).to(query.dtype), torch.tensor(0)
    lengths, sums = (query.shape[2], key.shape[2]), torch.zeros(query.shape[:3])
    return output, sums, unused.clone(), unused.clone(), *lengths, seed, unused, query.new_empty(0)


def flash_backward(gradient, query, key, value, *saved, scale=None):
    dropout, _, seed, _ = saved[-4:]
    weights, kept = attention_weights(query, key, dropout, seed)
    slopes = gradient.double() @ value.double().mT * kept * weights
    slopes = (slopes - weights * slopes.sum(-1, keepdim=True)) / query.shape[-1] ** 0.5
    results = (
        slopes @ key.double(),
        slopes.mT @ query.double(),
        (weights * kept).mT @ gradient.double(),
    )
    return tuple(x.to(query.dtype) for x in results)


@pytest.fixture
def flash_on_the_cpu():
    """Give CUDA's op a CPU kernel that, like the real one, refuses fp32 and hides its dropout."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", flash_backward, "CPU")
        yield


ATTENTION = """
class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).view(2, 16, 3, 2, 8).permute(2, 0, 3, 1, 4)
        output = torch.ops.aten._scaled_dot_product_flash_attention(*heads, {dropout})[0]
        return x + output.transpose(1, 2).reshape(32, 16)
network = nn.Sequential(model[0], Attention(16, 48), Norm(), Attention(16, 48), model[2])
for _ in range(3):
    step(loss_of(network))
result = network.state_dict(), torch.rand(2)
"""
ANGLES = """
class Norm(nn.Module):
    def forward(self, x):
        times = torch.linspace(3000, 9000, 32)[:, None]
        return x + (times @ torch.logspace(0, -1, 16)[None]).sin()  # here
"""


@pytest.mark.usefixtures("flash_on_the_cpu")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("layer", "kind"), [(NORM, "overflow"), (ANGLES, "rounding")], ids=["", ""]
)
def test_flash_attention_hides_no_fault(layer, kind, dropout):
    (finding,) = faults_of(layer + ATTENTION.format(dropout=dropout)).findings
    assert (finding.kind, finding.module) == (kind, "network.2")


@pytest.mark.usefixtures("flash_on_the_cpu")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_sound_model_with_flash_attention_is_compared_and_not_disturbed(dropout):
    code = "Norm = nn.Tanh" + ATTENTION.format(dropout=dropout)
    path, _ = write(code, prelude=CPU_PRELUDE)
    with amp_zoo.watch() as watcher:
        result = run_script(path)["result"]
    assert watcher.report.healthy and compared_the_model(watcher.report), watcher.report
    assert_identical(result, run_script(path)["result"])


@pytest.mark.standin
def test_bf16_is_diagnosed_on_a_card_that_only_emulates_it(monkeypatch):
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "major", 7)
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "minor", 5)
    assert not torch.cuda.is_bf16_supported(including_emulation=False)
    code = """
network = nn.Sequential(model[0], Norm(), model[2])
with torch.device("cuda"):
    step(loss_of(network, torch.bfloat16))
"""
    assert faults_of(ANGLES + code, emulate=False).findings[0].kind == "rounding"
    assert compared_the_model(faults_of("Norm = nn.Tanh" + code, emulate=False))


@pytest.mark.standin
@pytest.mark.parametrize("fix", [False, True])
@pytest.mark.parametrize("warm_up", [0, 3])
@pytest.mark.parametrize("captured", ["backward", "whole_step", "inference"])
def test_the_host_never_waits_while_a_graph_is_captured(captured, warm_up, fix, monkeypatch):
    model, x = nn.Linear(8, 1).cuda(), torch.randn(4, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(init_scale=8, enabled=captured == "backward")

    def run():
        with torch.autocast("cuda"), torch.set_grad_enabled(captured != "inference"):
            loss = model(x).square().mean()
        if captured != "inference":
            scaler.scale(loss).backward()
        if captured == "whole_step":
            optimizer.step()

    def kernels(watching):
        seen = []
        with watching:
            for _ in range(warm_up):
                run()
            model.zero_grad()
            scaler.scale(x)  # which sets its scale up
            with monkeypatch.context() as patch, standin.observed(lambda op, *_: seen.append(op)):
                patch.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: True)
                run()
        return seen

    assert kernels(amp_zoo.watch(fix=fix)) == kernels(contextlib.nullcontext())


@pytest.mark.standin
@pytest.mark.parametrize("layer", ["Norm = nn.Tanh", NORM], ids=["sound", "faulty"])
def test_activations_stay_on_the_device(layer):
    code = """
x, y = x.repeat(1024, 1), y.repeat(1024, 1)
network = nn.Sequential(model[0], *(nn.Linear(16, 16) for _ in range(6)), Norm(), model[2]).cuda()
"""
    variables, fetched = run_script(write(layer + code, prelude=PRELUDE)[0]), []

    def see(op, arguments, size):
        if op == "aten::copy_" and "@" in arguments.split(";")[0]:
            fetched.append(size // 2)  # it counts both the source and the target

    with standin.observed(see), amp_zoo.watch() as watcher:
        variables["step"](variables["loss_of"](variables["network"]))
    assert watcher.report.status == ("faulty" if layer is NORM else "healthy"), watcher.report
    assert sum(fetched) < 2 * (32 * 1024 * 16 * 2)  # two outputs, of the eight layers'
