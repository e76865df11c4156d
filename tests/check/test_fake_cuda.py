"""Code that insists on CUDA runs on the CPU, and computes what it would on CUDA's dispatch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from amp_zoo.probe.fake_cuda import fake_cuda
from tests.check.helpers import write
from tests.helpers import assert_identical

SPELLINGS = [
    "torch.ones(2).cuda(non_blocking=True)",
    "torch.ones(2).to(0)",
    "torch.ones(2).pin_memory().to(device=torch.device('cuda:0'), dtype=torch.float32)",
    "torch.ones(2, pin_memory=True).type('torch.cuda.FloatTensor')",
    "torch.cuda.FloatTensor(2).fill_(1)",
    "torch.cuda.FloatTensor([1, 1], device='cuda').type(torch.cuda.FloatTensor)",
    "nn.parallel.data_parallel(nn.Identity(), torch.ones(2).cuda(), [0])",
    "torch.tensor([1.0, 1.0], device='cuda')",
    "torch.zeros(2).new_ones(2, device=torch.cuda.current_device())",
    "torch.ones_like(torch.zeros(2), device='cuda')",
    "torch.rand(2, device='cuda', generator=torch.Generator('cuda').manual_seed(1)).ceil()",
    "torch.fft.fftfreq(2, device='cuda') * 0 + 1",
    "nn.LayerNorm(2, device='cuda').to('cuda:0').cuda(0).weight.detach()",
    "torch.load('ones.pt', map_location='cuda')",
    "torch.load('ones.pt', map_location=lambda storage, _: storage.cuda(0))",
]


@pytest.mark.parametrize("code", SPELLINGS)
def test_each_way_to_ask_for_cuda_gives_a_cpu_tensor(code):
    torch.save(torch.ones(2), "ones.pt")
    with fake_cuda():
        tensor = eval(compile(code, "train.py", "eval"))
    assert_identical(tensor, torch.ones(2))


def test_the_script_sees_a_gpu_and_torch_sees_none():
    with fake_cuda():
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        x = torch.ones(2).cuda()
        assert x.is_cuda and x.device == torch.device("cuda:0") and x.is_cpu
        assert nn.DataParallel(nn.ReLU()).device_ids == []
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0), torch.device("cuda"):
            assert torch.ones(1).is_cpu
        end.record()
        torch.cuda.current_stream().wait_stream(torch.cuda.Stream())
        assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 0
    assert not torch.cuda.is_available() and not x.is_cuda


def test_what_is_fetched_from_the_device_is_a_copy():
    with fake_cuda():
        weight = torch.zeros(2).cuda()
        snapshots = weight.cpu(), weight.to("cpu")
        weight += 1
        assert not any(x.is_cuda or x.any() for x in snapshots) and weight.get_device() == 0
        snapshots[0].cuda().add_(1)
        assert snapshots[0].cpu() is snapshots[0] and not snapshots[0].any()


def test_options_that_only_cuda_has_are_put_up_with():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with fake_cuda(), torch.random.fork_rng([0]), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        x = torch.ones(1, 1, 2, 8, device="cuda", requires_grad=True)
        nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
        torch.optim.AdamW([x], capturable=True).step()
    assert (x < 1).all()


def test_code_that_knows_torchs_own_functions_still_works():
    from torchvision import tv_tensors

    def ones(x):
        return x + torch.ones(2, device=x.device)

    with fake_cuda():
        assert isinstance(tv_tensors.Mask(torch.ones(2, 2)).to("cuda"), tv_tensors.Mask)
        assert nn.LazyLinear(2).to("cuda")(torch.ones(3)).shape == (2,)
        assert torch.jit.script(ones)(torch.ones(2)).tolist() == [2, 2]
        assert isinstance(torch.default_generator, torch.Generator)
        with torch.device("meta"):
            assert torch.ones(2).is_meta


@pytest.mark.standin
def test_a_script_ends_on_the_weights_that_cudas_dispatch_gives():
    path, _ = write(
        """
        import sys
        torch.manual_seed(1)  # on CUDA, the lines above have drawn from another generator
        x = torch.randn(4, 3, 8, 8).cuda()
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Softplus()).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            with torch.cuda.amp.autocast():
                loss = model(x).softmax(1).pow(2).sum(1).mean()
            step(loss)
        torch.save({k: x.cpu() for k, x in model.state_dict().items()}, sys.argv[1])
    """
    )
    check = [sys.executable, "-m", "amp_zoo.check", "--write", path]
    subprocess.run([sys.executable, path, "plain.pt"], check=True)
    native = subprocess.run([*check, "native.pt"], check=True, capture_output=True, text=True)
    folders = [x for x in os.environ["PYTHONPATH"].split(os.pathsep) if Path(x).name != "standin"]
    without = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    subprocess.run([*check, "emulated.pt"], check=True, env=without)
    assert "emulated" not in native.stdout + native.stderr
    assert_identical(torch.load("native.pt"), torch.load("plain.pt"))
    torch.testing.assert_close(torch.load("emulated.pt"), torch.load("plain.pt"))
