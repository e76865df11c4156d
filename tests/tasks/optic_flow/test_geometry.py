import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import map_coordinates

from amp_zoo.tasks.optic_flow import geometry
from amp_zoo.tasks.optic_flow.networks.correlation import Correlation


def constant_flow(u, v, height=6, width=8):
    return torch.tensor([u, v], dtype=torch.float32).view(1, 2, 1, 1).repeat(1, 1, height, width)


def test_warp_equals_scipys_bilinear_sampling():
    image, flow = torch.rand(1, 1, 9, 13), 4 * torch.randn(1, 2, 9, 13)
    rows, columns = np.mgrid[:9, :13]
    where = [rows + flow[0, 1].numpy(), columns + flow[0, 0].numpy()]
    expected = map_coordinates(image[0, 0].numpy(), where, order=1, mode="nearest")
    np.testing.assert_allclose(geometry.warp(image, flow)[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_flow_that_is_not_finite_shows_in_the_warp_and_crashes_nothing(value):
    image = torch.rand(1, 3, 6, 8, requires_grad=True)
    flow = constant_flow(value, value).requires_grad_()
    warped = geometry.warp(image, flow)
    warped.sum().backward()
    assert warped.isnan().all()
    assert geometry.range_map_visibility(flow.detach()).sum() == 0


def test_resizing_rescales_each_component_by_its_own_axis():
    resized = geometry.resize_flow(constant_flow(1, 2), (18, 4))
    torch.testing.assert_close(resized, constant_flow(0.5, 6, 18, 4))


def test_pixels_that_leave_the_frame_are_masked():
    expected = torch.zeros(6, 8)
    expected[1:, :6] = 1
    assert torch.equal(geometry.lands_in_frame(constant_flow(1.5, -1))[0, 0], expected)


@pytest.mark.parametrize("method", ["forward_backward", "range_map"])
def test_a_moving_bar_hides_what_it_covers(method):
    flow, reverse = constant_flow(0, 0), constant_flow(0, 0)
    flow[:, 0, :, 1:4], reverse[:, 0, :, 3:6] = 2, -2  # columns 1 to 3 move onto 3 to 5
    if method == "range_map":
        visible = geometry.range_map_visibility(reverse)
    else:
        visible = geometry.forward_backward_visibility(flow, reverse)
    assert visible[0, 0, 3].tolist() == [1, 1, 1, 1, 0, 0, 1, 1]


def test_the_range_map_equals_a_splat_by_hand():
    reverse = 1.5 * torch.randn(1, 2, 5, 6)
    expected = torch.zeros(5, 6)
    for y, x, row, column in itertools.product(range(5), range(6), range(5), range(6)):
        u, v = reverse[0, :, y, x].tolist()
        expected[row, column] += max(0, 1 - abs(x + u - column)) * max(0, 1 - abs(y + v - row))
    torch.testing.assert_close(geometry.range_map_visibility(reverse)[0, 0], expected.clamp(max=1))


@pytest.mark.parametrize(("radius", "size"), [(4, (8, 12)), (2, (5, 7)), (3, (1, 2))])
def test_correlation_and_its_gradient_equal_a_loop_over_shifts(radius, size):
    maps = [torch.randn(2, 6, *size, requires_grad=True) for _ in range(2)]
    padded = F.pad(maps[1], [radius] * 4)
    shifts = itertools.product(range(2 * radius + 1), repeat=2)
    products = [maps[0] * padded[..., y : y + size[0], x : x + size[1]] for y, x in shifts]
    expected, actual = torch.stack(products, 1).mean(2), Correlation(radius)(*maps)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, maps, grad_output) for x in (actual, expected))
    )
