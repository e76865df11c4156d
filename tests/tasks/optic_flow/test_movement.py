import math

import pytest
import torch
import torch.nn.functional as F

from amp_zoo.tasks.optic_flow.movement import COLUMNS, find_movement


def scene(camera, own, is_plain=False):
    """A black square of 30 px on a background, in 120×160. Returns two frames and the true flow."""
    world = F.interpolate(torch.rand(1, 3, 50, 60), scale_factor=4, mode="bilinear")[0] / 2 + 0.5
    if is_plain:
        world[:, 40:140, 40:180] = 0.8
    frames = []
    for time in (0, 1):
        left, top = 30 - time * camera[0], 30 - time * camera[1]
        frames.append(world[:, top : top + 120, left : left + 160].clone())
        left, top = 60 + time * (camera[0] + own[0]), 40 + time * (camera[1] + own[1])
        frames[-1][:, top : top + 30, left : left + 30] = 0
    flow = torch.tensor(camera).float().view(2, 1, 1).repeat(1, 120, 160)
    flow[:, 40:70, 60:90] += torch.tensor(own).view(2, 1, 1)
    return *frames, flow


def row(*arguments):
    return dict(zip(COLUMNS, find_movement(*arguments).row(), strict=True))


def test_an_object_is_told_from_a_panning_camera():
    measured = row(*scene(camera=(-2, 0), own=(3, 3)))
    assert (measured["camera_speed"], measured["camera_direction"]) == pytest.approx((2, 180), 0.01)
    assert measured["moving_fraction"] == 1
    assert measured["moving_fraction_without_camera"] == pytest.approx(900 / 19200, rel=0.1)
    assert measured["speed_without_camera"] == pytest.approx(math.hypot(3, 3), rel=0.01)
    assert measured["direction_without_camera"] == pytest.approx(45, abs=1)


def test_flow_that_drifts_on_a_plain_floor_is_neither_an_object_nor_the_camera():
    first, second, flow = scene(camera=(0, 0), own=(3, -3), is_plain=True)
    flow[0, 12:108, 12:148] += 1.5 * (flow[0, 12:108, 12:148] == 0)  # most of the frame
    measured = row(first, second, flow)
    assert measured["camera_speed"] < 0.1
    assert measured["moving_fraction"] == pytest.approx(900 / 19200, rel=0.4)
    assert measured["direction"] == pytest.approx(315, abs=10)


def test_a_still_scene_has_no_speed():
    measured = row(*scene(camera=(0, 0), own=(0, 0)))
    assert (measured["moving_fraction"], measured["speed"], measured["direction"]) == (
        0,
        None,
        None,
    )


@pytest.mark.parametrize("side", [0, 30])
def test_a_blank_background_is_at_rest_whatever_flow_is_guessed_for_it(side):
    first, second = torch.full((2, 3, 120, 160), 0.8)
    texture = torch.rand(3, side, side) / 2
    first[:, 40 : 40 + side, 60 : 60 + side] = second[:, 40 : 40 + side, 63 : 63 + side] = texture
    measured = row(first, second, torch.tensor([3.0, 0]).view(2, 1, 1).repeat(1, 120, 160))
    assert measured["camera_speed"] == 0
    assert measured["moving_fraction"] == pytest.approx(side**2 / 19200, rel=0.4)
