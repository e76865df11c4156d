"""MotionNet as in DeepEthogram (Bohnslav et al., 2021): all flows of a frame stack at once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow.config import MotionNetConfig
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride

_SLOPE = 0.1


def _conv_block(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    """Return a convolution with BatchNorm and a leaky ReLU."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(_SLOPE, inplace=True),
    )


class Refinement(nn.Module):
    """Doubles the resolution: joins a skip, deconvolved features and the coarser flow."""

    def __init__(self, inputs: int, skip: int, width: int, flow_channels: int) -> None:
        super().__init__()
        self.up = nn.Sequential(nn.ConvTranspose2d(inputs, width, 4, 2, 1), nn.LeakyReLU(_SLOPE))
        self.mix = _conv_block(skip + width + flow_channels, width, 3, 1)
        self.head = nn.Conv2d(width, flow_channels, 3, padding=1)

    def forward(self, features: Tensor, skip: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        flow = 2 * F.interpolate(flow, scale_factor=2, mode="bilinear")
        features = self.mix(torch.cat([skip, self.up(features), flow], dim=1))
        return features, self.head(features)


class MotionNet(FlowModel):
    """Predicts flow at ½, ¼ and ⅛ size with a U-Net. The published network has a width of 64."""

    encoder_names = ("to_half", "to_quarter", "to_eighth")
    output_count = 3
    photometric_scales = (1.0, 1.0, 1.0)
    smoothness_scales = (0.25, 0.5, 1.0)

    def __init__(self, config: MotionNetConfig) -> None:
        super().__init__()
        self.frame_count, width = config.frames, config.width
        flow_channels = 2 * (config.frames - 1)
        self.to_half = nn.Sequential(
            _conv_block(3 * config.frames, width, 7, 1), _conv_block(width, 2 * width, 5, 2)
        )
        self.to_quarter = _conv_block(2 * width, 4 * width, 3, 2)
        self.to_eighth = _conv_block(4 * width, 2 * width, 3, 2)
        self.head = nn.Conv2d(2 * width, flow_channels, 3, padding=1)
        self.up_to_quarter = Refinement(2 * width, 4 * width, 2 * width, flow_channels)
        self.up_to_half = Refinement(2 * width, 2 * width, width, flow_channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        frames = _standardise(fit_to_stride(frames, 8))
        stacks = torch.cat([frames, frames.flip(1)]) if both_ways else frames
        half = self.to_half(stacks.flatten(1, 2))
        quarter = self.to_quarter(half)
        eighth = self.to_eighth(quarter)
        coarse = self.head(eighth)
        features, middle = self.up_to_quarter(eighth, quarter, coarse)
        _, fine = self.up_to_half(features, half, middle)

        # A copy, so that compiled code can reshape it whichever layout the convolution chose.
        flows = [x.clone(memory_format=torch.contiguous_format) for x in (fine, middle, coarse)]
        flows = [flow.unflatten(1, (-1, 2)) for flow in flows]
        if both_ways:  # a reversed stack lists its pairs last to first
            flows = [torch.cat([x[: len(frames)], x[len(frames) :].flip(1)]) for x in flows]
        return [flow.flatten(0, 1) for flow in flows]


def _standardise(frames: Tensor) -> Tensor:
    """Remove each stack's colour and contrast, which say nothing of motion."""
    centred = frames - frames.mean((1, 3, 4), keepdim=True)
    return centred / (centred.std((1, 2, 3, 4), keepdim=True) + 0.01)
