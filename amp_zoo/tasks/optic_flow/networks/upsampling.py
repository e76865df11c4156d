"""Learned upsampling of a flow, as in RAFT (Teed and Deng, 2020). It keeps edges sharp."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow.geometry import neighbours

FACTOR = 4
_HIDDEN_CHANNELS = 32
_SMALLEST_START_WEIGHT = 0.03  # so that every neighbour gets a gradient


class ConvexUpsampling(nn.Module):
    """Enlarges a flow four times. Each new pixel is a learned mean of its 3×3 coarse neighbours."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(channels, _HIDDEN_CHANNELS, 3, padding=1)
        self.logits = nn.Conv2d(_HIDDEN_CHANNELS, 9 * FACTOR**2, 1)
        nn.init.zeros_(self.logits.weight)
        self.logits.bias = nn.Parameter(_bilinear_weights().log().flatten())

    def forward(self, flow: Tensor, features: Tensor) -> Tensor:
        """Take a flow (N, 2, h, w), and features of that size which tell where its edges are."""
        logits = self.logits(F.leaky_relu(self.hidden(features), 0.1))
        weights = logits.contiguous().unflatten(1, (9, FACTOR**2)).softmax(1)
        candidates = torch.stack(neighbours(FACTOR * flow, 1, repeat_edge=True), dim=1)
        mixed = (weights[:, :, None] * candidates[:, :, :, None]).sum(1)
        return F.pixel_shuffle(mixed.flatten(1, 2), FACTOR)


def _bilinear_weights() -> Tensor:
    """Return about the weights of bilinear upsampling: (3, 3) neighbours × (4, 4) new pixels."""
    positions = (torch.arange(FACTOR) + 0.5) / FACTOR - 0.5
    distances = (positions - torch.arange(-1.0, 2.0)[:, None]).abs()
    along_axis = (1 - distances).clamp(min=_SMALLEST_START_WEIGHT)
    return torch.einsum("ay,bx->abyx", along_axis, along_axis)
