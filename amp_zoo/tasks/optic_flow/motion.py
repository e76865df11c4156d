"""Measure how fast the training frames move, and choose the crop and the depth from that.

The measure is a classical flow of a few pairs. It needs no weights, and never reads true flow.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from amp_zoo.data.images import shrink, to_float
from amp_zoo.networks.any_size import pad_to_multiple, round_up
from amp_zoo.tasks.optic_flow import geometry, matching
from amp_zoo.tasks.optic_flow.matching import BLOCK

log = logging.getLogger(__name__)

_MEASURED_SIDE = 384  # larger frames are shrunk first
_SMALLEST_SIDE = 8  # of the coarsest image
_FASTEST = 0.005  # the fraction of blocks that may be faster than the measured motion
_FEWEST_MATCHED = 0.25  # of the blocks. With fewer, the frames have too little in common.
_CROP_PER_MOTION = 6  # so that most of a crop's pixels stay in it
_CROP_SIDES = (64, 192)
_FEWEST_LEVELS = 4


@dataclasses.dataclass(frozen=True)
class Motion:
    """What was measured of the training frames, as the network sees them.

    Attributes:
        pixels: The length of the fastest vectors.
        matched: The median fraction of a frame whose flow leads there and back again.
        size: The smallest height and width.
    """

    pixels: float
    matched: float
    size: tuple[int, int]

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self | None:
        """Return the motion that a checkpoint's run measured, if it did."""
        if not (stored := facts.get("motion")):
            return None
        height, width = stored["size"]
        return cls(stored["pixels"], stored["matched"], (height, width))

    def crop(self) -> tuple[int, int]:
        """Return a crop that holds the motion, as far as the frames and the cost allow."""
        wanted = round_up(math.ceil(_CROP_PER_MOTION * self.pixels), 32)
        side = min(max(wanted, _CROP_SIDES[0]), _CROP_SIDES[1])
        height, width = (max(32, min(side, length // 8 * 8)) for length in self.size)
        return height, width

    def levels(self) -> int:
        """Return the depth of an image pyramid at whose top the motion is under one pixel."""
        wanted = max(_FEWEST_LEVELS, 1 + math.ceil(math.log2(max(self.pixels, 1))))
        return min(wanted, _most_levels(self.size))

    def report(self, reach: float | None, crop: tuple[int, int]) -> None:
        """Log the motion. Warn if this crop, or a network of this `reach`, cannot learn it."""
        log.info("Motion: up to %.0f px a frame. Training on crops of %d×%d.", self.pixels, *crop)
        reach = min(reach or math.inf, min(crop) / 2)
        if self.matched < _FEWEST_MATCHED:
            log.warning(
                "The motion is beyond the network's reach: only %.0f%% of a frame can be found in "
                "the next. Are these consecutive frames of one scene?",
                100 * self.matched,
            )
        elif self.pixels > reach:
            log.warning(
                "The motion, up to %.0f px, is beyond the network's reach: on crops of %d×%d it "
                "learns about %.0f px. Shrink the frames to %.0f%% with data.max_side, or use a "
                "deeper network with a larger data.crop.",
                *(self.pixels, *crop, reach, 100 * reach / self.pixels),
            )


def measure_motion(pairs: Iterable[Tensor]) -> Motion | None:
    """Measure pairs of frames (2, 3, H, W). The fastest pair that can be matched counts."""
    speeds, fractions, sizes = [0.0], [], []
    for pair in pairs:
        small = to_float(shrink(pair, _MEASURED_SIDE)).float()
        flow = classical_flow(small, small.flip(0))
        is_matched = geometry.forward_backward_visibility(flow, flow.flip(0)) > 0
        lengths = flow.norm(dim=1, keepdim=True)[is_matched] * pair.shape[-1] / small.shape[-1]
        fractions.append(float(is_matched.float().mean()))
        sizes.append(pair.shape[-2:])
        if fractions[-1] >= _FEWEST_MATCHED:
            speeds.append(float(lengths.quantile(1 - _FASTEST)))
    if not sizes:
        return None
    height, width = map(min, zip(*sizes, strict=True))
    return Motion(round(max(speeds), 1), sorted(fractions)[len(fractions) // 2], (height, width))


def classical_flow(first: Tensor, second: Tensor) -> Tensor:
    """Return the flow between images (N, 3, H, W), by propagation and Lucas-Kanade on a pyramid."""
    height, width = first.shape[-2:]
    images = pad_to_multiple(torch.cat([first, second]), BLOCK)
    flow = first.new_zeros(len(first), 2, 1, 1)
    for level in reversed(matching.image_pyramid(images, _most_levels((height, width)))):
        here, there = matching.texture(level).chunk(2)
        flow = geometry.resize_flow(flow, tuple(side // BLOCK for side in level.shape[-2:]))
        for _ in range(2):
            flow = matching.Propagation()(here, there, flow)
            step, _ = matching.LucasKanade()(here, *matching.warp_by_blocks(here, there, flow))
            flow = flow + step
    return geometry.resize_flow(flow, images.shape[-2:])[..., :height, :width]


def _most_levels(size: tuple[int, int]) -> int:
    return max(2, 1 + int(math.log2(max(min(size) / _SMALLEST_SIDE, 1))))
