"""What keeps the flow right on plain and repeating surfaces."""

import math

import pytest
import torch
import torch.nn.functional as F

from amp_zoo.data.images import to_float
from amp_zoo.data.photos import sample_photos
from amp_zoo.tasks.optic_flow import matching, smoothing
from amp_zoo.tasks.optic_flow.config import SharedPyramidConfig
from amp_zoo.tasks.optic_flow.geometry import warp
from amp_zoo.tasks.optic_flow.networks.shared_pyramid import SharedPyramid


def test_the_sweeps_reach_the_solution_of_the_whole_linear_system(monkeypatch):
    monkeypatch.setattr(smoothing, "_SWEEPS", 300)
    first, warped = 0.1 * torch.rand(2, 1, 1, 12, 16, dtype=torch.float64)
    moments = matching.block_moments(first, warped, torch.ones_like(first))
    start = 0.1 * torch.randn(1, 2, 3, 4, dtype=torch.float64)
    pulls = smoothing._pulls(start, 0.1 * torch.rand(1, 3, 3, 4, dtype=torch.float64))

    def energy(flow):
        flow = flow.view_as(start)
        (u, v), (xx, yy, _, xy, xt, yt) = (flow - start)[0], moments[0]
        match = xx * u * u + 2 * xy * u * v + yy * v * v - 2 * (xt * u + yt * v)
        across = pulls[1][..., :-1] * flow.diff(dim=3).square()
        down = pulls[3][..., :-1, :] * flow.diff(dim=2).square()
        return (match + smoothing._DAMPING * (u * u + v * v)).sum() + across.sum() + down.sum()

    zero = start.new_zeros(24)
    slope = torch.func.grad(energy)(zero)
    expected = torch.linalg.solve(torch.autograd.functional.hessian(energy, zero), -slope)
    torch.testing.assert_close(smoothing._solve(moments, start, pulls).flatten(), expected)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_blocks_are_sampled_where_a_warp_of_the_whole_image_would(is_sparse):
    image, flows = torch.rand(2, 1, 12, 20), torch.randn(2, 3, 2, 3, 5)
    pixels = matching.Propagation(is_sparse).pixels
    sampled = matching._sample_blocks(image, flows, pixels)
    for number, flow in enumerate(flows.unbind(1)):
        warped = warp(image, F.interpolate(4 * flow, scale_factor=4))
        torch.testing.assert_close(sampled[:, :, number], F.pixel_unshuffle(warped, 4)[:, pixels])


def facade(shift):
    """A synthetic wall with windows every 9 or 10 px, under soft shading."""
    y, x = torch.meshgrid(
        torch.arange(128.0) - shift[1], torch.arange(160.0) - shift[0], indexing="ij"
    )
    windows = (2 * math.pi * x / 9).sin() + (2 * math.pi * y / 10).sin()
    return (0.5 + 0.1 * windows + 0.05 * (x / 11).sin() + 0.05 * (y / 9).cos()).expand(3, -1, -1)


@pytest.mark.parametrize(("solver", "is_followed"), [("global", True), ("local", False)])
@torch.no_grad()
def test_a_repeating_pattern_is_followed_past_its_period(solver, is_followed):
    network = SharedPyramid(SharedPyramidConfig(solver=solver)).eval()
    flow = network(torch.stack([facade((0, 0)), facade((9, -5))])[None], both_ways=False)[0][0]
    error = (flow - torch.tensor([9.0, -5.0]).view(2, 1, 1)).norm(dim=0).mean()
    assert (error < 0.5) == is_followed, error


@pytest.mark.parametrize(("solver", "is_filled"), [("global", True), ("local", False)])
@torch.no_grad()
def test_a_plain_surface_takes_the_flow_of_its_rim(solver, is_filled):
    photo = to_float(sample_photos("train", 384)[0]).clone()
    photo[:, 80:160, 110:190] = 0.5
    frames = torch.stack([photo[:, 40:200, 54:246], photo[:, 43:203, 48:240]])
    network = SharedPyramid(SharedPyramidConfig(solver=solver)).eval()
    network.clear_corrections()
    flow = network(frames[None], both_ways=False)[0][0, :, 40:120, 56:136]
    error = (flow - torch.tensor([6.0, -3.0]).view(2, 1, 1)).norm(dim=0).mean()
    assert (error < 0.05) == is_filled, error
