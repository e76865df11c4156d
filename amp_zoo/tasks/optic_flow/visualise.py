"""Make the images for TensorBoard. Flow is shown as colour: hue is direction, white is at rest."""

import torch
from torch import Tensor
from torchvision.utils import flow_to_image

from amp_zoo.data.images import to_float
from amp_zoo.tasks.optic_flow.geometry import warp


def tensorboard_images(
    first: Tensor, second: Tensor, flow: Tensor, target: Tensor | None, visible: Tensor
) -> dict[str, Tensor]:
    """Return named images of two frames (3, H, W), their flow (2, H, W) and a mask (1, H, W).

    The true flow `target`, if there is one, is shown beside the prediction, on one colour scale.
    """
    flows = [flow] if target is None else [flow, target]
    full_colour_at = max_length(flows[-1])
    warped = warp(second[None], flow[None])[0]
    return {
        "frames": torch.cat([first, second], dim=2),
        "flow": torch.cat([flow_colours(x, full_colour_at) for x in flows], dim=2),
        "warped": torch.cat([first, warped], dim=2),
        "occlusion": 1 - visible.expand(3, -1, -1),
    }


def max_length(flow: Tensor) -> float:
    """Return the length of the longest known vector of a flow (2, H, W)."""
    return flow.nan_to_num(0, 0, 0).norm(dim=0).max().item()


def flow_colours(flow: Tensor, full_colour_at: float) -> Tensor:
    """Turn (2, H, W) into RGB in [0, 1]. Unknown flow is black.

    Lengths of `full_colour_at` pixels and more are saturated. It is at least one pixel, so that
    noise in a still scene stays pale.
    """
    known = flow.isfinite().all(0)
    flow = flow.where(known, 0) / max(full_colour_at, 1.0)
    flow = flow / flow.norm(dim=0).clamp(min=1)
    # torchvision scales by the longest vector that it is given: add a row of unit vectors.
    unit_row = torch.full_like(flow[:, :1], 0.5**0.5)
    return to_float(flow_to_image(torch.cat([flow, unit_row], dim=1))[:, :-1]) * known
