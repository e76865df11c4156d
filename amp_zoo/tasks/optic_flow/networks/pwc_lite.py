"""PWC-lite (Liu et al., ARFlow, 2020), with the standardised features of UFlow."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow.config import PwcLiteConfig
from amp_zoo.tasks.optic_flow.geometry import Warp, resize_flow
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride, split_pairs
from amp_zoo.tasks.optic_flow.networks.correlation import Correlation

_SLOPE = 0.1
_SUMMARY_CHANNELS = 32


def _layer(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution with a leaky ReLU."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation)
    nn.init.kaiming_normal_(convolution.weight, a=_SLOPE)
    return nn.Sequential(convolution, nn.LeakyReLU(_SLOPE, inplace=True))


def _flow_head(inputs: int) -> nn.Conv2d:
    """Return the convolution that outputs a flow.

    It starts near zero flow, where the photometric gradient points the right way.
    """
    head = nn.Conv2d(inputs, 2, 3, padding=1, bias=False)
    nn.init.normal_(head.weight, std=1e-3)
    return head


class Decoder(nn.Module):
    """Computes features and a flow residual. Each layer reads the outputs of the two before it."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        input_widths = [inputs, widths[0], *map(sum, itertools.pairwise(widths))]
        self.layers = nn.ModuleList(map(_layer, input_widths, widths))
        self.head = _flow_head(input_widths[-1])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        previous = x = self.layers[0](x)
        for layer in itertools.islice(self.layers, 1, None):
            output = layer(x)
            x, previous = torch.cat([previous, output], dim=1), output
        return previous, self.head(x)


def _context_network(inputs: int, widths: Sequence[int]) -> nn.Sequential:
    """Return dilated convolutions that refine a flow. Dilations double, but the last is 1."""
    dilations = [2**index for index in range(len(widths) - 1)] + [1]
    sizes = zip([inputs, *widths], widths, dilations, strict=False)
    return nn.Sequential(*(_layer(a, b, dilation=d) for a, b, d in sizes), _flow_head(widths[-1]))


class PwcLite(FlowModel):
    """Refines flow from the coarsest level to ¼. Outputs: full size, then ¼, ⅛ and so on."""

    def __init__(self, config: PwcLiteConfig) -> None:
        super().__init__()
        self.output_count = len(config.pyramid)
        self.photometric_scales = (1.0, 0.25, 0.25)[: self.output_count]
        self.smoothness_scales = (0.0, 1.0)
        self.pyramid = nn.ModuleList(
            nn.Sequential(_layer(inputs, outputs, stride=2), _layer(outputs, outputs))
            for inputs, outputs in itertools.pairwise([3, *config.pyramid])
        )
        self.summaries = nn.ModuleList(
            _layer(channels, _SUMMARY_CHANNELS, kernel=1) for channels in config.pyramid[:0:-1]
        )
        self.warp = Warp()
        self.correlation = Correlation(config.radius)
        self.decoder = Decoder((2 * config.radius + 1) ** 2 + _SUMMARY_CHANNELS + 2, config.decoder)
        self.context = (
            _context_network(config.decoder[-1] + 2, config.context) if config.context else None
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        x = 2 * fit_to_stride(frames, 2 ** len(self.pyramid)).flatten(0, 1) - 1
        levels = []
        for level in self.pyramid:
            x = level(x)
            levels.append(x)

        flows: list[Tensor] = []  # from the coarsest level up; each new one goes in front
        for features, summary in zip(levels[:0:-1], self.summaries, strict=True):
            first, second = split_pairs(features.unflatten(0, frames.shape[:2]), both_ways)
            if flows:
                flow = resize_flow(flows[0], first.shape[-2:])
                second = self.warp(second, flow)
            else:
                flow = frames.new_zeros(len(first), 2, *first.shape[-2:])
            costs = F.leaky_relu(
                self.correlation(_standardise(first), _standardise(second)), _SLOPE
            )
            hidden, residual = self.decoder(_join(costs, summary(first), flow))
            flow = flow + residual
            if self.context is not None:
                flow = flow + self.context(_join(hidden, flow))
            flows.insert(0, flow)
        return [resize_flow(flows[0], frames.shape[-2:]), *flows]


def _standardise(features: Tensor) -> Tensor:
    """Centre each channel, then standardise each pixel, so that the costs are correlations."""
    features = features - features.mean((2, 3), keepdim=True)
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


def _join(*maps: Tensor) -> Tensor:
    """Concatenate channels in the first map's dtype, as the next convolution would take them."""
    channels_last = [x.to(maps[0].dtype).permute(0, 2, 3, 1) for x in maps]
    return torch.cat(channels_last, dim=-1).permute(0, 3, 1, 2)
