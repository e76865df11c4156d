"""The interface of the flow networks, and their common helpers."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.networks.any_size import as_new_symbol, is_same_size, larger
from amp_zoo.tasks.optic_flow.motion import Motion


class FlowModel(nn.Module):
    """The base class of the flow networks.

    `forward(frames, both_ways)` takes stacks (B, T, 3, H, W) in [0, 1], of any size. It returns
    `output_count` flows (N, 2, h, w), finest first, with one row for each pair of `split_pairs`.
    """

    frame_count = 2
    reach: float | None = None  # about the fastest motion that it can learn, in pixels, if known
    encoder_names: Sequence[str] = ()  # the modules that `model.encoder` stands for
    output_count: int
    # The weights of its outputs in the loss, unless the config gives others.
    photometric_scales: Sequence[float]
    smoothness_scales: Sequence[float]

    def fit_to(self, motion: Motion) -> None:
        """Adapt to the motion of the training frames, without changing any weight's shape."""

    def load_pretrained(self) -> Mapping[str, str]:
        """Load starting weights, if the network has any, and return where they came from."""
        return {}


def split_pairs(stacks: Tensor, both_ways: bool) -> tuple[Tensor, Tensor]:
    """Turn (B, T, ...) into the first and second members of B × (T − 1) consecutive pairs.

    With `both_ways`, the same pairs follow again, reversed.
    """
    first, second = stacks[:, :-1].flatten(0, 1), stacks[:, 1:].flatten(0, 1)
    if both_ways:
        return torch.cat([first, second]), torch.cat([second, first])
    return first, second


def fit_to_stride(frames: Tensor, stride: int, smallest: int = 0) -> Tensor:
    """Enlarge (B, T, 3, H, W) to multiples of `stride`. Unlike padding, it keeps scales aligned."""
    fewest = max(1, smallest // stride)
    counts = [larger(fewest, (side + stride - 1) // stride) for side in frames.shape[-2:]]
    size = [stride * as_new_symbol(count, fewest) for count in counts]
    if is_same_size(size, frames.shape[-2:]):
        return frames
    return F.interpolate(frames.flatten(1, 2), size, mode="bilinear").unflatten(1, (-1, 3))
