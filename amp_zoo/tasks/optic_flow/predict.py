"""Predict the flow between consecutive frames, in memory."""

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from amp_zoo.data.images import shrink, to_float
from amp_zoo.networks.any_size import fit_long_side, is_symbolic, resize_antialiased, smaller

log = logging.getLogger(__name__)

# Runs the task on a batch with an `image`, and returns its `flow`.
Infer = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def network_frames(frames: Tensor, max_side: int | None) -> Tensor:
    """Shrink stacks (B, T, 3, H, W), if need be, until neither side is longer than `max_side`."""
    size = frames.shape[-2:]
    if max_side is None or not is_symbolic(size):
        return shrink(frames, max_side)
    shrunk = list(map(smaller, size, fit_long_side(size, max_side)))
    return resize_antialiased(frames.flatten(0, 1), shrunk).unflatten(0, frames.shape[:2])


def predict_stack(frames: Sequence[Tensor], infer: Infer, frame_count: int) -> Tensor:
    """Return the flows (T − 1, 2, H, W) between T frames. The last fills up a short stack."""
    padding = [frames[-1]] * (frame_count - len(frames))
    image = torch.stack([to_float(frame) for frame in (*frames, *padding)])[None]
    return infer({"image": image})["flow"][: len(frames) - 1]


def predict_frames(frames: Sequence[Tensor], infer: Infer, frame_count: int) -> Tensor:
    """Return the flow (2, H, W) between two frames, or the flows (T − 1, 2, H, W) between more."""
    if len(frames) < frame_count:
        log.warning("The network takes %d frames: the last is repeated.", frame_count)
    flows = predict_stack(frames, infer, frame_count)
    return flows[0] if len(frames) == 2 else flows
