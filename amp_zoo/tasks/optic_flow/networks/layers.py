"""The layers that the coarse-to-fine networks are built from. They are PWC-lite's."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SLOPE = 0.1
SUMMARY_CHANNELS = 32  # of the first frame's features, as the decoder sees them


def conv_layer(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution with a leaky ReLU."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation)
    nn.init.kaiming_normal_(convolution.weight, a=SLOPE)
    return nn.Sequential(convolution, nn.LeakyReLU(SLOPE, inplace=True))


def feature_pyramid(widths: Sequence[int]) -> nn.ModuleList:
    """Return stages of two convolutions. The first stage takes RGB, and each halves the size."""
    return nn.ModuleList(
        nn.Sequential(conv_layer(inputs, outputs, stride=2), conv_layer(outputs, outputs))
        for inputs, outputs in itertools.pairwise([3, *widths])
    )


def flow_head(inputs: int, has_bias: bool) -> nn.Conv2d:
    """Return the convolution that outputs a flow.

    It starts near zero flow, where the photometric gradient points the right way.
    """
    head = nn.Conv2d(inputs, 2, 3, padding=1, bias=has_bias)
    nn.init.normal_(head.weight, std=1e-3)
    if head.bias is not None:
        nn.init.zeros_(head.bias)
    return head


class Decoder(nn.Module):
    """Computes features and a flow residual. Each layer reads the outputs of the two before it."""

    def __init__(self, inputs: int, widths: Sequence[int], has_head_bias: bool = False) -> None:
        super().__init__()
        input_widths = [inputs, widths[0], *map(sum, itertools.pairwise(widths))]
        self.layers = nn.ModuleList(map(conv_layer, input_widths, widths))
        self.head = flow_head(input_widths[-1], has_head_bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        previous = x = self.layers[0](x)
        for layer in itertools.islice(self.layers, 1, None):
            output = layer(x)
            x, previous = torch.cat([previous, output], dim=1), output
        return previous, self.head(x)


def context_network(
    inputs: int, widths: Sequence[int], has_head_bias: bool = False
) -> nn.Sequential | None:
    """Return dilated convolutions that refine a flow. Dilations double, but the last is 1."""
    if not widths:
        return None
    dilations = [2**index for index in range(len(widths) - 1)] + [1]
    sizes = zip([inputs, *widths], widths, dilations, strict=False)
    layers = [conv_layer(a, b, dilation=d) for a, b, d in sizes]
    return nn.Sequential(*layers, flow_head(widths[-1], has_head_bias))


def level_dropout(start: Tensor, refined: Tensor, probability: float, training: bool) -> Tensor:
    """Return a level's refined flow, or for a random fraction of the pairs the flow it began with.

    This is UFlow's. It keeps each level from counting on the others.
    """
    if not (training and probability):
        return refined
    is_dropped = torch.rand(len(start), 1, 1, 1, device=start.device) < probability
    return start.where(is_dropped, refined)


def standardise_pixels(features: Tensor) -> Tensor:
    """Give each pixel's features a mean of 0 and a variance of 1."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


def join(*maps: Tensor) -> Tensor:
    """Concatenate channels in the first map's dtype, as the next convolution would take them."""
    channels_last = [x.to(maps[0].dtype).permute(0, 2, 3, 1) for x in maps]
    return torch.cat(channels_last, dim=-1).permute(0, 3, 1, 2)
