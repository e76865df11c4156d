"""A flow network that uses the same weights at every level of an image pyramid.

At each level it takes two classical steps, and then learns what they get wrong. As all levels
are alike, its depth is free: it can train on small crops, and follow fast motion in whole frames.
It joins SPyNet's warped images, PWC-lite's layers and RAFT's upsampling.
"""

import torch
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow import matching
from amp_zoo.tasks.optic_flow.config import SharedPyramidConfig
from amp_zoo.tasks.optic_flow.geometry import resize_flow
from amp_zoo.tasks.optic_flow.matching import BLOCK, texture
from amp_zoo.tasks.optic_flow.motion import Motion
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride, split_pairs
from amp_zoo.tasks.optic_flow.networks.correlation import Correlation
from amp_zoo.tasks.optic_flow.networks.layers import (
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
from amp_zoo.tasks.optic_flow.smoothing import HornSchunck

_DEFAULT_LEVELS = 5  # until the motion is measured
_SMALLEST_TRAINING_SIDE = 12  # of a level. In less, nearly every pixel is at a border.


class BlockWarp(nn.Module):
    """Calls `warp_by_blocks`. It is a module so that `keep_fp32` can name it."""

    def forward(self, first: Tensor, second: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        return matching.warp_by_blocks(first, second, flow)


class SharedPyramid(FlowModel):
    """Refines flow over `levels` images. Outputs: full size, ¼, ½ and ⅛.

    The second and the fourth are the two finest levels' flows. The others are those, enlarged.
    """

    encoder_names = ("pyramid",)
    output_count = 4
    photometric_scales = (1.0, 0.0, 0.5)
    smoothness_scales = (0.0, 1.0, 0.0, 0.5)

    def __init__(self, config: SharedPyramidConfig) -> None:
        super().__init__()
        self.config, self.levels = config, config.levels or _DEFAULT_LEVELS
        self.pyramid = nn.Sequential(*feature_pyramid(config.pyramid))
        self.summary = conv_layer(config.pyramid[-1], SUMMARY_CHANNELS, kernel=1)
        self.is_global = config.solver == "global"
        self.propagation = matching.Propagation(is_sparse=self.is_global)
        self.warp = BlockWarp()
        self.lucas_kanade = HornSchunck() if self.is_global else matching.LucasKanade()
        self.correlation = Correlation(config.radius)
        costs, clues = (2 * config.radius + 1) ** 2, matching.LucasKanade.CLUE_CHANNELS
        self.decoder = Decoder(costs + SUMMARY_CHANNELS + 2 + clues, config.decoder)
        self.context = context_network(config.decoder[-1] + 2, config.context)
        is_learned, channels = config.upsampling == "learned", config.decoder[-1] + SUMMARY_CHANNELS
        self.upsampling = ConvexUpsampling(channels) if is_learned else None
        self.to(memory_format=torch.channels_last)

    def fit_to(self, motion: Motion) -> None:
        self.levels = self.config.levels or motion.levels()
        self.reach = 2.0 ** (self.levels + 1)

    def clear_corrections(self) -> None:
        """Leave the flow to the classical steps. Untrained, the network would only add noise."""
        nn.init.zeros_(self.decoder.head.weight)
        if self.context is not None:
            nn.init.zeros_(self.context[-1].get_parameter("weight"))

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        images = fit_to_stride(frames, BLOCK).flatten(0, 1)
        pyramid = matching.image_pyramid(images, self.levels, blurs=self.is_global)
        if self.training:
            pyramid[2:] = [x for x in pyramid[2:] if min(x.shape[-2:]) >= _SMALLEST_TRAINING_SIDE]

        flows: list[Tensor] = []  # from the coarsest level up; each new one goes in front
        for number, level in reversed(list(enumerate(pyramid))):
            # The coarser levels share their weights with the two that have a loss, so they
            # need no gradient of their own.
            flow = flows[0].detach() if flows else None
            grain = matching.faint_texture(level, number) if self.is_global else texture(level)
            stacks = torch.cat([level, grain], dim=1).unflatten(0, frames.shape[:2])
            first, second = split_pairs(stacks, both_ways)
            for _ in range(self._iterations(number) - 1):
                # With the global solver, the network gains nothing from being repeated.
                repeated = self._match if self.is_global else self._refine
                flow = repeated(first, second, flow)[0]
            flow, features = self._refine(first, second, flow)
            flows.insert(0, flow)

        if self.upsampling is None:
            full = resize_flow(flows[0], images.shape[-2:])
        else:
            full = self.upsampling(flows[0], features)
        half = resize_flow(flows[1], pyramid[1].shape[-2:])
        return [resize_flow(full, frames.shape[-2:]), flows[0], half, flows[1]]

    def _iterations(self, level: int) -> int:
        if self.training:
            return 1
        if self.is_global and level == 0:  # the finest level is three quarters of the work
            return min(self.config.iterations, 2)
        return self.config.iterations

    def _match(
        self, first: Tensor, second: Tensor, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take the two classical steps. Return the flow after both, after the first, and clues.

        The images have four channels: red, green, blue and their `texture`.
        """
        size, textures = (
            tuple(side // BLOCK for side in first.shape[-2:]),
            (first[:, 3:], second[:, 3:]),
        )
        if earlier is None:
            start = first.new_zeros(len(first), 2, *size)
        else:
            start = self.propagation(*textures, resize_flow(earlier, size))
        warped, inside = self.warp(*textures, start)
        neighbourhood = (start, first[:, :3]) if self.is_global else ()
        step, clues = self.lucas_kanade(textures[0], warped, inside, *neighbourhood)
        return start + step, start, clues

    def _refine(
        self, first: Tensor, second: Tensor, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return one level's flow, at ¼ of its images' size, and the features that it came from."""
        flow, start, clues = self._match(first, second, earlier)
        warped, _ = self.warp(first[:, :3], second[:, :3], flow if self.is_global else start)
        costs, summary = self._compare(first[:, :3], warped)
        hidden, residual = self.decoder(join(costs, summary, _detail(flow), clues))
        flow = flow + residual
        if self.context is not None:
            flow = flow + self.context(join(hidden, _detail(flow)))
        flow = level_dropout(start, flow, self.config.level_dropout, self.training)
        return flow, join(hidden, summary)

    def _compare(self, first: Tensor, warped: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost volume of two images, and a summary of the first one's features."""
        colour = first.mean((2, 3), keepdim=True)
        features, others = self.pyramid(4 * torch.cat([first - colour, warped - colour])).chunk(2)
        mean = features.mean((2, 3), keepdim=True)
        own, others = standardise_pixels(features - mean), standardise_pixels(others - mean)
        # Less the image's costs with itself, they are all 0 where the flow is right.
        return 2 * self.correlation(own, others - own), self.summary(features)


def _detail(flow: Tensor) -> Tensor:
    """Return how a flow differs from its surroundings, in pixels. That is alike at any speed."""
    return BLOCK * (flow - matching.local_mean(flow, 5))
