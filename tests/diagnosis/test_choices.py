"""Following another pass's choices from what little is kept of them."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from amp_zoo.diagnosis.choices import Choices
from amp_zoo.diagnosis.compact import Packed, Sample
from amp_zoo.precision.torch_private import intercepted
from tests.helpers import DEVICES, assert_identical

CPU = torch.device("cpu")


def follow(function, exact, inexact):
    """Return what `function(inexact)` gives when it follows `function(exact)`, and the follower."""
    choices = Choices(kinks=True)
    with intercepted(choices.record):
        function(exact)
    follower = choices.follower()
    with intercepted(follower):
        return function(inexact), follower


def gradient_of(function):
    def gradient(x):
        x = x.detach().requires_grad_()
        y = function(x)
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    return gradient


def nearly(x, dtype):
    return (x + 0.02 * torch.randn_like(x)).to(dtype)


def stored_bytes(value):
    """Return the bytes of all tensors that can be reached from `value`."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(stored_bytes, value))
    return stored_bytes(vars(value)) if hasattr(value, "__dict__") else 0


ACTIVATIONS = {
    "relu": F.relu,
    "threshold": lambda x: F.threshold(x, 0.1, -1.0),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
    "prelu": lambda x: F.prelu(x, x.new_full([1], 0.25)),
    "relu6": F.relu6,
    "hardtanh": lambda x: F.hardtanh(x, -0.3, 0.7),
    "hardtanh without a floor": lambda x: F.hardtanh(x, -math.inf, 1.0),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "abs": torch.abs,
    "max_pool": lambda x: F.max_pool2d(x, 3, 2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 7),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_half_pass_takes_the_slopes_of_the_fp32_pass(name, dtype, device):
    exact = 3 * torch.randn(3, 5, 41, 43, device=device).to(memory_format=torch.channels_last)
    inexact, gradient = nearly(exact, dtype), gradient_of(ACTIVATIONS[name])
    followed, _ = follow(gradient, exact, inexact)
    assert (gradient(inexact) - gradient(exact)).abs().max() > 0.15
    assert (followed - gradient(exact)).abs().max() < 0.05  # hardswish's slope is curved
    assert followed.stride() == gradient(inexact).stride()


@pytest.mark.parametrize("damage", [math.nan, math.inf, 1e4])
def test_one_ruined_value_in_a_large_input_stops_the_following(damage):
    exact = torch.randn(100_000)
    inexact = nearly(exact, torch.float16)
    assert_identical(follow(lambda x: x > 0, exact, inexact)[0], exact > 0)
    inexact[1] = damage  # which no evenly spaced sample holds
    result, follower = follow(lambda x: x > 0, exact, inexact)
    assert_identical(result, inexact > 0)
    assert not follower.changed_choices


def test_dropout_keeps_one_bit_for_each_value():
    x, choices = torch.randn(1000, 80), Choices(kinks=False)
    with intercepted(choices.record):
        expected = torch.native_dropout(x, 0.5, True)[0]
    with intercepted(choices.follower()):
        assert_identical(torch.native_dropout(x.half(), 0.5, True)[0], expected.half())
    assert stored_bytes(choices) == x.numel() / 8


@pytest.mark.parametrize(
    ("values", "size"),
    [
        (torch.arange(35).view(5, 7).t() % 3 == 0, 5),
        (torch.tensor(True), 1),
        (torch.zeros(0, 3, dtype=torch.bool), 0),
        (torch.zeros(0, 3), 0),
        (torch.tensor([0.0, 1.0, 1.0]), 1),
        (torch.tensor([-128, 127]), 2),
        (torch.tensor([0, 128]), 4),
        (torch.tensor([-1.0, 32768.0]), 8),
        (torch.tensor([0, 2**31]), 16),
        (torch.tensor([1.0] * 99 + [0.5]), 400),
        (torch.tensor([1.0, math.inf]), 8),
        (torch.tensor([1j]), 8),
    ],
)
def test_packing_loses_no_value(values, size):
    packed = Packed(values)
    assert_identical(packed.unpack(CPU), values)
    assert stored_bytes(packed) == size


@pytest.mark.parametrize("shape", [(), (7, 9), (4095, 2), (4096, 64), (16, 32, 64, 64)])
def test_a_sample_tells_the_whole_tensors_error(shape):
    exact = torch.randn(shape)
    error = 0.03 * torch.randn(shape)
    if shape:
        error[..., ::2] = 0  # which a sample with an even step would meet alone
    own, truth = Sample(exact + error), float(error.double().norm())
    size = float(exact.double().norm())
    assert own.relative_error(Sample(exact)) == pytest.approx(truth / size, rel=0.1)
    assert own.absolute_error(Sample(exact)) == pytest.approx(truth / exact.numel() ** 0.5, rel=0.1)


def test_masks_and_shared_infinities_are_no_error():
    exact = torch.randn(10_000).half().float()
    exact[1::3], exact[2::3] = -math.inf, math.inf
    own = exact.half().nan_to_num(posinf=math.inf)
    assert Sample(own).relative_error(Sample(exact)) == 0


def test_resnet_keeps_a_bit_for_each_relu_and_two_bytes_for_each_pooled_value():
    model, sizes = torchvision.models.resnet18(), []
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(lambda _, x, y: sizes.append(y.numel() / 8))
    model.maxpool.register_forward_hook(lambda _, x, y: sizes.append(y.numel() * 2))

    def overhead(batch_size):
        choices, images = Choices(kinks=True), torch.randn(batch_size, 3, 96, 96)
        sizes.clear()
        with intercepted(choices.record):
            model(images).sum().backward()
        return stored_bytes(choices) - sum(sizes)

    assert overhead(1) == overhead(2) < 300_000  # the samples, which do not grow with the batch
