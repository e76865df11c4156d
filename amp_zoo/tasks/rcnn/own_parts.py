"""This task's contract for a user's loss terms. See docs/own_parts.md.

The backbone's is in `backbones.py`, and the transform's in `data/augment.py`.
"""

from typing import Any

import torch
from torch import Tensor

from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.own_parts.losses import ExtraLosses
from amp_zoo.tasks.own_parts.network import trial_size
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head

_BUILT_IN_TERMS = ("objectness", "rpn_box_reg", "classifier", "box_reg")


def build_extra_losses(config: RcnnConfig, model: Any, head: Head, classes: Classes) -> ExtraLosses:
    """Build and try the user's terms, if there are any."""
    losses = ExtraLosses(config.extra_losses, built_in=(*_BUILT_IN_TERMS, head))
    if losses:
        size = trial_size(model.transform.size_divisible)
        images = [dummy_images(2, 3, *size)]
        features = trial_run(model.backbone, images, "The backbone", "it must run.", lambda _: True)
        targets = [_dummy_target(size, head, classes) for _ in range(2)]
        losses.check([features, targets], "(features, targets), as torchvision's heads get them")
    return losses


def _dummy_target(size: tuple[int, int], head: Head, classes: Classes) -> dict[str, Tensor]:
    """Return one object that fills the image."""
    height, width = size
    target = {"boxes": torch.tensor([[0.0, 0.0, width, height]]), "labels": torch.tensor([1])}
    if head == "mask":
        return target | {"masks": torch.ones(1, height, width, dtype=torch.uint8)}
    centre = torch.tensor([width / 2, height / 2, 2])
    return target | {"keypoints": centre.repeat(1, len(classes.keypoints), 1)}
