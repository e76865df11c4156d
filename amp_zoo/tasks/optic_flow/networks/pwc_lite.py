"""PWC-lite (Liu et al., ARFlow, 2020): as published, and in a form that learns sooner."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow.config import PwcLiteConfig
from amp_zoo.tasks.optic_flow.geometry import Warp, resize_flow
from amp_zoo.tasks.optic_flow.networks.arflow_weights import KEY, read_pwc_weights
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride, split_pairs
from amp_zoo.tasks.optic_flow.networks.correlation import Correlation
from amp_zoo.tasks.optic_flow.networks.layers import (
    SLOPE,
    SUMMARY_CHANNELS,
    Decoder,
    context_network,
    conv_layer,
    feature_pyramid,
    join,
    level_dropout,
    standardise_pixels,
)
from amp_zoo.tasks.optic_flow.networks.upsampling import ConvexUpsampling


class PwcLite(FlowModel):
    """Refines flow from the coarsest level to ¼. Outputs: full size, then ¼, ⅛ and so on.

    Its inputs are centred, and as in UFlow its features are standardised before they are matched.
    """

    encoder_names = ("pyramid",)
    has_head_biases = False

    def __init__(self, config: PwcLiteConfig) -> None:
        super().__init__()
        self.config, self.output_count = config, len(config.pyramid)
        self.photometric_scales = (1.0, 0.25, 0.25)[: self.output_count]
        self.smoothness_scales = (0.0, 1.0)
        self.reach = config.radius * 2 ** len(config.pyramid) / 2
        self.pyramid = feature_pyramid(config.pyramid)
        self.summaries = nn.ModuleList(
            conv_layer(channels, SUMMARY_CHANNELS, kernel=1) for channels in config.pyramid[:0:-1]
        )
        self.warp = Warp()
        self.correlation = Correlation(config.radius)
        inputs, hidden = (2 * config.radius + 1) ** 2 + SUMMARY_CHANNELS + 2, config.decoder[-1]
        self.decoder = Decoder(inputs, config.decoder, self.has_head_biases)
        self.context = context_network(hidden + 2, config.context, self.has_head_biases)
        is_learned = config.upsampling == "learned"
        self.upsampling = ConvexUpsampling(hidden + SUMMARY_CHANNELS) if is_learned else None
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        x = self.prepare(fit_to_stride(frames, 2 ** len(self.pyramid)).flatten(0, 1))
        levels = []
        for level in self.pyramid:
            x = level(x)
            levels.append(x)

        flows: list[Tensor] = []  # from the coarsest level up; each new one goes in front
        for features, summarise in zip(levels[:0:-1], self.summaries, strict=True):
            first, second = split_pairs(features.unflatten(0, frames.shape[:2]), both_ways)
            if flows:
                start = self.enlarge(flows[0], first.shape[-2:])
                second = self.warp(second, start)
            else:
                start = frames.new_zeros(len(first), 2, *first.shape[-2:])
            costs, summary = F.leaky_relu(self.match(first, second), SLOPE), summarise(first)
            hidden, residual = self.decoder(join(costs, summary, start))
            flow = start + residual
            if self.context is not None:
                flow = flow + self.context(join(hidden, flow))
            flows.insert(0, level_dropout(start, flow, self.config.level_dropout, self.training))
        finest = flows[0]
        if self.upsampling is not None:
            finest = self.upsampling(finest, join(hidden, summary))
        return self.outputs(finest, flows, frames.shape[-2:])

    def prepare(self, images: Tensor) -> Tensor:
        return 2 * images - 1

    def match(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the cost volume of two feature maps. Standardised, its costs are correlations."""
        first, second = (x - x.mean((2, 3), keepdim=True) for x in (first, second))
        return self.correlation(standardise_pixels(first), standardise_pixels(second))

    def enlarge(self, flow: Tensor, size: tuple[int, ...]) -> Tensor:
        return resize_flow(flow, size)

    def outputs(self, finest: Tensor, flows: list[Tensor], size: tuple[int, ...]) -> list[Tensor]:
        """Return the network's outputs, given each level's flow and the frames' size."""
        return [resize_flow(finest, size), *flows]

    def load_pretrained(self) -> Mapping[str, str]:
        if self.config.weights is None:
            return {}
        weights = read_pwc_weights(self.config.weights, self.has_head_biases)
        weights.load_into(self, KEY)
        return {"pwc_lite": weights.source}


class ArFlow(PwcLite):
    """PWC-lite as ARFlow published it. Outputs: each level enlarged, to full size, ½, ¼, ..."""

    has_head_biases = True

    def __init__(self, config: PwcLiteConfig) -> None:
        super().__init__(config)
        self.output_count = len(config.pyramid) - 1
        self.photometric_scales = (1.0, 1.0, 1.0, 1.0)[: self.output_count]
        self.smoothness_scales = (1.0,)

    def prepare(self, images: Tensor) -> Tensor:
        return images

    def match(self, first: Tensor, second: Tensor) -> Tensor:
        return self.correlation(first, second)

    def enlarge(self, flow: Tensor, size: tuple[int, ...]) -> Tensor:
        return _enlarge_from_corners(flow, 2)

    def outputs(self, finest: Tensor, flows: list[Tensor], size: tuple[int, ...]) -> list[Tensor]:
        enlarged = [_enlarge_from_corners(flow, 4) for flow in flows]
        finest = enlarged[0] if self.upsampling is None else finest
        return [resize_flow(finest, size), *enlarged[1:]]


def _enlarge_from_corners(flow: Tensor, factor: int) -> Tensor:
    return F.interpolate(factor * flow, scale_factor=factor, mode="bilinear", align_corners=True)
