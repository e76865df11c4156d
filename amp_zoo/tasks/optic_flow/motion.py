"""Measure how fast the training frames move, and choose the crop and the depth from that.

The measure is a classical flow of a few pairs. It needs no weights, and never reads true flow.
"""

import dataclasses
import logging
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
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
_CHANGE = 0.08  # of a pixel's brightness between two frames. Less may be noise.
_FEWEST_CHANGED = 0.001  # of the pixels. With fewer, a pair is still.
_FEWEST_FOLLOWED = 0.4  # of the changed pixels. With fewer, the flow has lost what moves.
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
        followed: The median fraction of the changed pixels that the flow explains. Under a fixed
            camera, a lost object shows only here, as the background still matches.
    """

    pixels: float
    matched: float
    size: tuple[int, int]
    followed: float = 1.0

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self | None:
        """Return the motion that a checkpoint's run measured, if it did."""
        if not (stored := facts.get("motion")):
            return None
        height, width = stored["size"]
        return cls(
            stored["pixels"], stored["matched"], (height, width), stored.get("followed", 1.0)
        )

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
        elif self.followed < _FEWEST_FOLLOWED:
            log.warning(
                "Some motion is beyond the network's reach: flow explains only %.0f%% of what "
                "changes between frames. A small object is lost once it moves by over a quarter of "
                "its own size, so use a higher frame rate. Flickering light also has this effect.",
                100 * self.followed,
            )


class ReachCheck:
    """Warns, once, if the frames to predict on move faster than the network can follow."""

    _EVERY = 50  # stacks, as the measure costs about as much as a prediction

    def __init__(self, reach: float | None, max_side: int | None) -> None:
        self._reach, self._max_side = reach, max_side
        self._count, self._has_warned = 0, False

    def __call__(self, frames: Sequence[Tensor]) -> None:
        """Look at the first pair of a stack of frames (3, H, W)."""
        is_due = self._count % self._EVERY == 0
        self._count += 1
        if self._reach is None or self._has_warned or not is_due:
            return
        pair = torch.stack([to_float(frame) for frame in frames[:2]])
        motion = measure_motion([shrink(pair, self._max_side)])
        if motion is not None and motion.pixels > self._reach:
            self._has_warned = True
            log.warning(
                "The motion, up to %.0f px, is beyond the network's reach of %.0f px, so the flow "
                "will be wrong. Lower data.max_side, or for the shared pyramid add "
                "task.model.shared_pyramid.levels=%d.",
                *(motion.pixels, self._reach, motion.levels()),
            )


def measure_motion(pairs: Iterable[Tensor]) -> Motion | None:
    """Measure pairs of frames (2, 3, H, W). The fastest pair that can be matched counts."""
    speeds, fractions, sizes, followed = [0.0], [], [], []
    for pair in pairs:
        small = to_float(shrink(pair, _MEASURED_SIDE)).float()
        flow = classical_flow(small, small.flip(0))
        is_matched = geometry.forward_backward_visibility(flow, flow.flip(0)) > 0
        lengths = flow.norm(dim=1, keepdim=True)[is_matched] * pair.shape[-1] / small.shape[-1]
        fractions.append(float(is_matched.float().mean()))
        sizes.append(pair.shape[-2:])
        if fractions[-1] >= _FEWEST_MATCHED:
            speeds.append(float(lengths.quantile(1 - _FASTEST)))
        if (fraction := _followed_fraction(small, flow, is_matched)) is not None:
            followed.append(fraction)
    if not sizes:
        return None
    height, width = map(min, zip(*sizes, strict=True))
    return Motion(
        pixels=round(max(speeds), 1),
        matched=statistics.median_high(fractions),
        size=(height, width),
        followed=statistics.median_high(followed or [1.0]),
    )


def _followed_fraction(pair: Tensor, flow: Tensor, is_matched: Tensor) -> float | None:
    """Return the fraction of a pair's changed pixels that its flow explains; None if it is still.

    Either direction counts, since a place that an object covers in one frame has no match.
    """
    pair = pair - pair.mean((2, 3), keepdim=True)  # a change of exposure is no motion
    pair = pair * pair.std() / pair.std((1, 2, 3), keepdim=True).clamp(min=1e-6)

    def difference_from(other: Tensor) -> Tensor:
        return matching.local_mean((pair - other).abs().mean(1, keepdim=True), 3)

    change = difference_from(pair.flip(0))
    has_changed = change[0] > _CHANGE
    if has_changed.float().mean() < _FEWEST_CHANGED:
        return None
    is_explained = is_matched & (difference_from(geometry.warp(pair.flip(0), flow)) < change / 2)
    return float(is_explained.any(0)[has_changed].float().mean())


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
