"""Make the images for TensorBoard and movies. In a flow, hue is direction, and white is at rest."""

import functools
import math

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import to_tensor
from torchvision.utils import flow_to_image

from amp_zoo.data.captions import side_by_side
from amp_zoo.data.images import resize, shrink, to_float
from amp_zoo.tasks.optic_flow.geometry import warp

_PANEL_SIDE = 960  # the longest, of each half of a movie
_SMALLEST_LEGEND = 24  # pixels


def tensorboard_images(
    first: Tensor, second: Tensor, flow: Tensor, target: Tensor | None, visible: Tensor
) -> dict[str, Tensor]:
    """Return named images of two frames (3, H, W), their flow (2, H, W) and a mask (1, H, W).

    The true flow `target`, if there is one, is shown beside the prediction, on one colour scale.
    """
    flows = {"prediction": flow} | ({} if target is None else {"truth": target})
    full_colour_at = max_length(flow if target is None else target)
    warped = warp(second[None], flow[None])[0]
    colours = {name: flow_colours(x, full_colour_at) for name, x in flows.items()}
    return {
        "frames": torch.cat([first, second], dim=2),  # pixel for pixel as they were read
        "flow": side_by_side(colours),
        "warped": side_by_side({"first frame": first, "second, warped": warped}),
        "occlusion": _occlusion_image(visible, len(flows)),
    }


def _occlusion_image(visible: Tensor, flow_panels: int) -> Tensor:
    """Show a mask (1, H, W) at half the size of a flow.

    Viewers scale each image to the same width, so it gets a grey margin out to the flows' width.
    """
    _, height, width = visible.shape
    small = resize(1 - visible, (math.ceil(height / 2), math.ceil(width / 2))).expand(3, -1, -1)
    padded = F.pad(small, (0, flow_panels * width - small.shape[2]), value=0.9)
    return side_by_side(dict(zip(["occluded (white)", ""], padded.split(width, 2), strict=False)))


def movie_frame(frame: Tensor, flow: Tensor, is_object: Tensor | None, scale: float) -> Tensor:
    """Return the frame with its moving objects (h, w) in colour, and beside it the whole flow.

    A colour wheel in the corner gives `scale`, the speed of the full colours.
    """
    frame = to_float(shrink(frame, _PANEL_SIDE))
    size = frame.shape[1:]
    colours = flow_colours(resize(flow, size), scale)
    if is_object is not None:
        frame = torch.lerp(frame, colours, 0.6 * resize(is_object[None].float(), size))
    if (side := min(size) // 7) >= _SMALLEST_LEGEND:
        legend = _legend(side, scale)
        colours[:, -legend.shape[1] :, -side:] = legend
    return torch.cat([frame, colours], dim=2)


@functools.lru_cache(maxsize=1)
def _legend(side: int, scale: float) -> Tensor:
    steps = torch.linspace(-1.05, 1.05, side)
    vectors = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    wheel = flow_colours(vectors, 1).where(vectors.norm(dim=0) <= 1, 1)
    label = Image.new("RGB", (side, side // 3), "white")
    centre = label.width / 2, label.height / 2
    ImageDraw.Draw(label).text(centre, f"{scale:g} px", "black", anchor="mm", font_size=side // 4)
    return torch.cat([wheel, to_tensor(label)], dim=1)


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
