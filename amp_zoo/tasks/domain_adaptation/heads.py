"""The built-in networks' heads, which turn a backbone's maps into the prototypes' features."""

import torch
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

from amp_zoo.tasks.domain_adaptation.segmentation import resize_map


class PyramidHead(nn.Module):
    """Sums all four stages of the backbone at ¼ resolution. This is the light model's head."""

    width = 64

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, self.width, 1) for count in channels)
        self.mix = nn.Sequential(
            nn.ReLU(), nn.Conv2d(self.width, self.width, 3, padding=1), nn.GroupNorm(8, self.width)
        )

    def forward(self, stages: list[Tensor]) -> Tensor:
        x = self.laterals[-1](stages[-1])
        for index in reversed(range(len(stages) - 1)):
            x = self.laterals[index](stages[index]) + resize_map(x, stages[index].shape[-2:])
        return self.mix(x)


class AtrousHead(nn.Module):
    """Applies the paper's atrous spatial pyramid: five branches, weighted by squeeze-excitation."""

    width = 256

    def __init__(self, channels: int) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(channels, self.width, 1)] + [
            nn.Conv2d(channels, self.width, 3, padding=rate, dilation=rate)
            for rate in (6, 12, 18, 24)
        ]
        self.branches = nn.ModuleList(
            nn.Sequential(x, nn.GroupNorm(32, self.width), nn.ReLU()) for x in convolutions
        )
        joined = len(convolutions) * self.width
        self.mix = nn.Sequential(
            SqueezeExcitation(joined, joined // 16),
            nn.Conv2d(joined, self.width, 3, padding=1),
            nn.GroupNorm(32, self.width),
            nn.Dropout2d(0.1),
        )

    def forward(self, stages: list[Tensor]) -> Tensor:
        return self.mix(torch.cat([branch(stages[-1]) for branch in self.branches], dim=1))


class PatchHead(nn.Module):
    """Splits each of a transformer's patches into 2×2 cells, and mixes neighbouring cells."""

    width = 64

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.split = nn.Sequential(nn.Conv2d(channels, 4 * self.width, 1), nn.PixelShuffle(2))
        self.mix = nn.Sequential(
            nn.ReLU(), nn.Conv2d(self.width, self.width, 3, padding=1), nn.GroupNorm(8, self.width)
        )

    def forward(self, patches: Tensor) -> Tensor:
        return self.mix(self.split(patches))
