import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import amp_zoo
from amp_zoo.precision.cpu.small_maps import convolution, roi_align, small_map_kernels
from tests.engine.toys import Classifier, fit

CPU = torch.device("cpu")
pairs = lambda low, high: st.tuples(*[st.integers(low, high)] * 2)  # noqa: E731


def with_gradients(function, *inputs):
    output = function()
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad(output, inputs, weights)


@given(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(3, 6), st.booleans())
def test_a_convolution_is_torchs(kernel, stride, padding, size, bias):
    width = 512 // min(kernel)
    layer = nn.Conv2d(width, width + 2, kernel, stride, padding, bias=bias)
    layer.to(memory_format=torch.channels_last)
    x = torch.randn(2, width, *size, requires_grad=True)
    assert (
        convolution.forward(x.detach(), layer.weight.detach(), None, *geometry(layer)) is not None
    )
    wanted = with_gradients(lambda: layer(x), x, *layer.parameters())
    with small_map_kernels(layer, CPU):
        found = with_gradients(lambda: layer(x), x, *layer.parameters())
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def geometry(layer):
    return layer.stride, layer.padding, layer.dilation, False, [0, 0], layer.groups


@pytest.mark.parametrize("options", [{"dilation": 2}, {"groups": 2}, {"dtype": torch.float64}])
def test_other_convolutions_are_left_to_torch(options):
    layer = nn.Conv2d(256, 256, 3, padding=2, **options).to(memory_format=torch.channels_last)
    x = torch.randn(1, 256, 4, 4, dtype=layer.weight.dtype)
    wanted = layer(x)
    with small_map_kernels(layer, CPU):
        assert torch.equal(layer(x), wanted)


@given(pairs(1, 20), pairs(1, 7), st.integers(1, 3), st.integers(0, 9))
def test_the_gradient_of_roi_align_is_torchvisions(size, bins, samples, count):
    torch.manual_seed(count)
    x = torch.randn(3, 4, *size, requires_grad=True)
    corners = 60 * torch.rand(count, 2) - 10  # some regions are tiny, and some outside the map
    regions = torch.cat(
        [torch.randint(2, (count, 1)), corners, corners + 40 * torch.rand(count, 2) ** 3], dim=1
    )
    output = torchvision.ops.roi_align(x, regions, bins, 0.5, samples)
    gradient = torch.randn(output.shape)
    found = roi_align.backward(gradient, regions, 0.5, *bins, *x.shape, samples, False)
    torch.testing.assert_close(found, *torch.autograd.grad(output, x, gradient), atol=1e-4, rtol=0)


def test_a_users_emulation_outlives_a_run():
    task, x = Classifier(), torch.randn(1, 256, 2, 2)
    task.large = nn.Conv2d(256, 256, 3, padding=1).to(memory_format=torch.channels_last)
    with amp_zoo.autocast(task):
        wanted = task.large(x)
    fit(task, precision="fp32", steps=1)
    with amp_zoo.autocast(task):
        assert torch.equal(task.large(x), wanted)


@pytest.mark.parametrize(
    ("keys", "is_on"),
    [({}, True), ({"small_map_kernels": False}, False), ({"backend": "native"}, False)],
)
def test_the_kernels_obey_their_key_and_the_backend_and_show_in_the_summary(
    keys, is_on, monkeypatch
):
    calls, task = [], Classifier()
    task.large = nn.Conv2d(256, 256, 3).to(memory_format=torch.channels_last)
    monkeypatch.setattr(convolution, "forward", lambda *args: calls.append(1))
    summary = fit(task, precision={"name": "fp32", **keys}, steps=1)
    assert bool(calls) == ("aten::convolution" in summary["small_map_kernels"]) == is_on
