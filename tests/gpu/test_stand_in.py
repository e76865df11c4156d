"""The stand-in must refuse what CUDA refuses, and take CUDA's paths. A GPU passes these too."""

import threading

import pytest
import torch

pytestmark = pytest.mark.cuda

MISTAKES = {
    "two devices": lambda x: x + torch.ones(3),
    "a host scalar in a list": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "writing to the host": lambda x: torch.ones(4, 3).add_(x),
    "a device index for the host": lambda x: torch.ones(4)[x[0].long() * 0],
    "a host index_select": lambda x: x.index_select(0, torch.tensor([1])),
    "a host generator": lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
    "host weights": lambda x: torch.conv2d(x[None, None], torch.ones(1, 1, 1, 1)),
    "numpy": lambda x: x.numpy(),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mixing_devices_is_refused(name):
    x = torch.randn(4, 3, device="cuda")
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda"):
        MISTAKES[name](x)


def test_the_device_has_random_numbers_of_its_own():
    state = torch.get_rng_state()
    torch.rand(3, device="cuda")
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_follows_cudas_rules_and_backward_runs_in_the_devices_thread():
    model, threads = torch.nn.Linear(3, 2).cuda(), []
    with torch.autocast("cuda"):
        y = model(torch.randn(4, 3, device="cuda"))
        assert (y.dtype, y.softmax(1).dtype) == (torch.float16, torch.float32)
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert threads[0] != threading.get_ident()


@pytest.mark.standin
def test_waits_and_launches_are_counted():
    from counting import counted

    x = torch.randn(4, device="cuda")
    with counted() as counts:
        (x + x).view(2, 2)
    assert (counts.launches, counts.waits) == (1, {})
    with counted() as counts:
        x.sum().item(), x.cpu(), torch.ones(2).cuda(), torch.ones(2).to("cuda", non_blocking=True)
    assert counts.waits.total() == 3
