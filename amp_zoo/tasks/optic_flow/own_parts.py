"""This task's contracts for a user's network, loss terms and transform. See docs/own_parts.md."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from amp_zoo.data.images import to_float
from amp_zoo.networks.any_size import round_up
from amp_zoo.tasks.optic_flow.config import FlowConfig
from amp_zoo.tasks.optic_flow.data.synthetic import render_one
from amp_zoo.tasks.optic_flow.geometry import resize_flow
from amp_zoo.tasks.optic_flow.networks.base import FlowModel, fit_to_stride, split_pairs
from amp_zoo.tasks.own_parts.augment import Augmentation, as_float_image, is_image
from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.own_parts.losses import ExtraLosses
from amp_zoo.tasks.own_parts.network import (
    NETWORK_KEY,
    OWN_WEIGHTS,
    build_network,
    size_multiple_of,
    trial_size,
)

log = logging.getLogger(__name__)

_BUILT_IN_TERMS = ("charbonnier", "ssim", "census", "smoothness", "second_pass")
_TRIAL_SIZE = (64, 96)


class OwnFlowNetwork(FlowModel):
    """Wraps a user's network of two frames, so that it takes stacks of any size.

    The first flow is the prediction, so reverse a list like RAFT's. In eval mode that one is
    enough. If the network has an attribute `smallest_side`, smaller frames are enlarged to it.
    """

    smoothness_scales = (1.0,)

    def __init__(self, section: Section) -> None:
        super().__init__()
        self.net = build_network(section)
        self._multiple = size_multiple_of(self.net)
        self._smallest_side = round_up(getattr(self.net, "smallest_side", 1), self._multiple)
        self.encoder_names = ["net.encoder"] if hasattr(self.net, "encoder") else []
        self._widths = self._try_network()
        self.output_count = len(self._widths)
        if self._are_iterations:
            self.photometric_scales = [0.8**age for age in range(self.output_count)]
        else:
            self.photometric_scales = (1.0, 0.25, 0.25)[: self.output_count]

    def _try_network(self) -> list[int]:
        """Check the contract, and return the width of each flow in train mode."""
        contract = (
            "the network takes (first, second), each (N, 3, H, W) in [0, 1], and returns a flow "
            "(N, 2, h, w) in pixels of its own size, or a list of them, finest first. H and W are "
            f"any multiples of {self._multiple}, which its attributes size_multiple and "
            "smallest_side can change."
        )
        size = [max(side, self._smallest_side) for side in trial_size(self._multiple)]
        first, second = dummy_images(2, 3, 3, *size)
        outputs = []

        def fits(output: Any) -> bool:
            outputs.append(output)
            return _are_flows(output, len(first))

        trial_run(self.net, [first, second], NETWORK_KEY, contract, fits)
        # Train mode is tried last. In eval mode, many networks return their finest flow alone.
        return [flow.shape[-1] for flow in _as_list(outputs[-1])]

    @property
    def _are_iterations(self) -> bool:
        return len(self._widths) > 1 and len(set(self._widths)) == 1

    def forward(self, frames: Tensor, both_ways: bool) -> list[Tensor]:
        fitted = fit_to_stride(frames, self._multiple, self._smallest_side)
        first, second = split_pairs(fitted, both_ways)
        finest, *coarser = _as_list(self.net(first.contiguous(), second.contiguous()))
        return [resize_flow(finest, frames.shape[-2:]), *coarser]

    def load_pretrained(self) -> Mapping[str, str]:
        """Load nothing, as that is up to the user's code. Say how the network is used."""
        log.info(
            "%s replaces task.model. Its flows: %d, by default with the weights %s in the loss.",
            *(NETWORK_KEY, self.output_count, [round(x, 2) for x in self.photometric_scales]),
        )
        if self._are_iterations:
            log.warning(
                "%s returns flows of one size, and the FIRST is taken for the prediction. If its "
                "best comes last, as RAFT's does, reverse the list.",
                NETWORK_KEY,
            )
        return {"network": OWN_WEIGHTS}


def _as_list(flows: Any) -> list[Any]:
    return list(flows) if isinstance(flows, list | tuple) else [flows]


def _are_flows(output: Any, count: int) -> bool:
    flows = _as_list(output)
    if not (flows and all(isinstance(x, Tensor) and x.is_floating_point() for x in flows)):
        return False
    if not all(x.ndim == 4 and x.shape[:2] == (count, 2) for x in flows):
        return False
    return all(fine.shape[-1] >= coarse.shape[-1] for fine, coarse in itertools.pairwise(flows))


def build_extra_losses(config: FlowConfig) -> ExtraLosses:
    """Build and try the user's terms, if there are any."""
    losses = ExtraLosses(config.extra_losses, _BUILT_IN_TERMS)
    if losses:
        flow, first, second = dummy_images(3, 2, 3, *(config.data.crop or _TRIAL_SIZE))
        arguments = "(flow, first, second): (N, 2, H, W) in pixels, and two (N, 3, H, W) in [0, 1]"
        losses.check([flow[:, :2], first, second], arguments)
    return losses


class FrameAugmentation:
    """Applies the user's transform to all frames of a training sample together."""

    def __init__(self, section: Section, frame_count: int, crop: tuple[int, int]) -> None:
        contract = (
            f"it takes {frame_count} frames, each (3, H, W) in [0, 1], and returns them in that "
            "range or as uint8, and of one size."
        )
        self._crop = crop
        self._augmentation = Augmentation(section, contract, _are_frames_of_one_size)
        self._augmentation.check(*map(tv_tensors.Image, dummy_images(frame_count, 3, *crop)))

    def __call__(self, original: Mapping[str, Any]) -> dict[str, Any]:
        sample = dict(original)
        if "scene" in sample:  # the device would render it, which is too late for the transform
            frames, sample["mirror"] = render_one(sample.pop("scene"), "train", self._crop), False
        else:
            frames = to_float(sample["pixels"].permute(0, 3, 1, 2))
        outputs: Sequence[Tensor] = self._augmentation(*map(tv_tensors.Image, frames))
        pixels = torch.stack([as_float_image(x) for x in outputs]).permute(0, 2, 3, 1)
        return sample | {"pixels": pixels}


def _are_frames_of_one_size(*frames: Any) -> bool:
    return all(map(is_image, frames)) and len({x.shape for x in frames}) == 1
