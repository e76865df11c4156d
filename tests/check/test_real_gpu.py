"""The check on CUDA's own kernels, streams and memory, which the stand-in does not have."""

import pytest
import torch

import amp_zoo
from tests.check.helpers import NORM, compared_the_model, faults_of, run_script, write
from tests.check.test_gpu import ANGLES

pytestmark = [
    pytest.mark.cuda(real=True),
    pytest.mark.filterwarnings("ignore:amp_zoo. :RuntimeWarning"),
]

SOUND = "Norm = nn.Tanh"
ATTENTION = """
from torch.nn.attention import SDPBackend, sdpa_kernel
class Layer(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).view(2, 16, 3, 2, 8).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.{backend}):
            output = F.scaled_dot_product_attention(*heads, dropout_p={dropout}, is_causal=True)
        return x + output.transpose(1, 2).reshape(32, 16)
def layer():
    return Layer(16, 48)
"""
RECURRENT = """
class Layer(nn.{cell}):
    def forward(self, x):
        return x + super().forward(x.view(8, 4, 16))[0].reshape(32, 16)
def layer():
    return Layer(16, 16, num_layers=2, dropout={dropout})
"""
CONVOLUTION = """
def layer():
    block = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()
    return nn.Sequential(nn.Unflatten(1, (16, 1, 1)), *block, nn.Dropout(0.1), nn.Flatten())
"""
LAYERS = {
    **{
        f"{backend}-{dropout}": ATTENTION.format(backend=f"{backend}_ATTENTION", dropout=dropout)
        for backend in ("FLASH", "EFFICIENT", "CUDNN")
        for dropout in (0.0, 0.25)
    },
    **{
        f"{cell}-{dropout}": RECURRENT.format(cell=cell, dropout=dropout)
        for cell in ("LSTM", "GRU")
        for dropout in (0.0, 0.25)
    },
    "convolution": CONVOLUTION,
}
TRAINING = """
network = nn.Sequential(model[0], layer(), Norm(), layer(), model[2]).cuda()
optimizer = torch.optim.AdamW(network.parameters(), fused=True)
with torch.device("cuda"):
    for _ in range(3):
        step(loss_of(network))
result = network.state_dict(), torch.rand(2, device="cuda")
"""


@pytest.fixture(params=LAYERS)
def layer(request):
    if "-" in request.param and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0 or more")
    return LAYERS[request.param]


@pytest.mark.parametrize(
    ("norm", "kind"), [(NORM, "overflow"), (ANGLES, "rounding")], ids=["overflow", "rounding"]
)
def test_a_fused_kernel_hides_no_fault(layer, norm, kind):
    (finding,) = faults_of(norm + layer + TRAINING, emulate=False).findings
    assert (finding.kind, finding.module) == (kind, "network.2")


def test_a_sound_model_is_compared_and_not_disturbed(layer):
    path, _ = write(SOUND + layer + TRAINING)
    with amp_zoo.watch() as watcher:
        result = run_script(path)["result"]
    assert watcher.report.healthy and compared_the_model(watcher.report), watcher.report
    torch.testing.assert_close(result, run_script(path)["result"], rtol=0, atol=1e-6)


CAPTURE = """
network = nn.Sequential(model[0], Norm(), model[2])
stream = torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())
def backward():
    with torch.autocast("cuda", cache_enabled=False):
        loss = F.mse_loss(network(x), y)
    scaler.scale(loss).backward()
with torch.cuda.stream(stream):
    for _ in range(3):
        optimizer.zero_grad()
        backward()
        scaler.step(optimizer)
        scaler.update()
torch.cuda.current_stream().wait_stream(stream)
graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    backward()
for _ in range(20):
    graph.replay()
    scaler.step(optimizer)
    scaler.update()
result = network.state_dict()
"""


def test_a_captured_graph_trains_as_it_does_unwatched():
    path, _ = write(SOUND + CAPTURE)
    with amp_zoo.watch() as watcher:
        result = run_script(path)["result"]
    assert watcher.report.healthy, watcher.report
    torch.testing.assert_close(result, run_script(path)["result"], rtol=0, atol=0)


def test_the_steps_before_a_capture_show_the_fault():
    assert faults_of(NORM + CAPTURE, emulate=False).findings[0].kind == "overflow"


WIDE = """
x, y = x.repeat(1 << 15, 1), y.repeat(1 << 15, 1)
network = nn.Sequential(model[0], *(nn.Linear(16, 16) for _ in range(30)), Norm(), model[2]).cuda()
for _ in range(3):
    step(loss_of(network))
result = network.state_dict()
"""


@pytest.mark.parametrize("room", [1.15, 1.5, 2.5])
@pytest.mark.parametrize("norm", [SOUND, NORM], ids=["sound", "faulty"])
def test_a_nearly_full_card_ends_no_script_and_passes_no_fault(norm, room):
    path, _ = write(norm + WIDE)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    expected = run_script(path)["result"]
    allowed = room * torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with amp_zoo.watch() as watcher:
            result = run_script(path)["result"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    wrong = "faulty" if norm is SOUND else "healthy"
    print(watcher.report)
    assert watcher.report.status != wrong, watcher.report
