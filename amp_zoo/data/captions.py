"""Put images side by side under captions, for TensorBoard and the report."""

import math
from collections.abc import Mapping

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import to_tensor

_NARROWEST_PANEL = 128  # pixels, for a caption that can be read


def side_by_side(panels: Mapping[str, Tensor]) -> Tensor:
    """Join images (3, H, W) in [0, 1], each under its caption. Small ones are enlarged."""
    row = torch.cat(list(panels.values()), dim=2)
    zoom = math.ceil(_NARROWEST_PANEL * len(panels) / row.shape[2])
    row = row.repeat_interleave(zoom, dim=1).repeat_interleave(zoom, dim=2)
    width = row.shape[2] // len(panels)
    size = width // 12
    bar = Image.new("RGB", (row.shape[2], 3 * size // 2), "white")
    for number, caption in enumerate(panels):
        ImageDraw.Draw(bar).text((number * width + 2, size // 8), caption, "black", font_size=size)
    return torch.cat([to_tensor(bar), row], dim=1)
