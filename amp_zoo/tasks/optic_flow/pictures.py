"""Show flow as colour: the hue is the direction, and white is at rest."""

import torch
from torch import Tensor
from torchvision.utils import flow_to_image

from amp_zoo.data.images import to_float


def longest(flow: Tensor) -> float:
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
