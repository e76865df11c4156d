"""`task.augment`: apply a user's transform to an image with its boxes, and masks or keypoints.

The target has `boxes`, `labels`, and `masks` or `keypoints` with their `visibility`. With keypoints
it also has `corners`, three more points. A transform must move them too, as they show a flip.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from amp_zoo.errors import UserError
from amp_zoo.precision.random_state import generators_restored
from amp_zoo.tasks.own_parts.augment import (
    AUGMENT_KEY,
    Augmentation,
    AugmentError,
    as_float_image,
    is_image,
)
from amp_zoo.tasks.own_parts.building import dummy_images
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.rcnn.data.datasets import TrainSamples, collate
from amp_zoo.tasks.rcnn.data.skeleton import mirror_order
from amp_zoo.tasks.rcnn.data.transfer import finish_batch

Target = dict[str, Tensor]

_CONTRACT = (
    "it takes (image, target) as torchvision's v2 transforms do, and returns both. The image stays "
    "(3, H, W), in [0, 1] or uint8. Each of the target's {} keeps a row for each box{}."
)
_ENTRIES = {
    "mask": ("labels and masks", ""),
    "keypoint": (
        "labels and keypoints",
        ", so leave out SanitizeBoundingBoxes, which is done for you",
    ),
}
_SMALLEST_BOX = 1.0  # in pixels, as for torchvision's SanitizeBoundingBoxes
_PIXEL_CENTRE = 0.5  # torchvision's keypoints are pixel indices, and ours are at the centres
_TRIES_FOR_A_FLIP = 20


class ObjectAugmentation:
    """Applies the user's transform to one of `samples`, and gives a float `image` and its `target`.

    `dropped_objects` counts those that the transform removed, or moved out of the image.
    """

    def __init__(self, samples: TrainSamples, section: Section) -> None:
        self._mirror = samples.mirror
        if samples.head == "keypoint" and not samples.config.flip:
            self._mirror = mirror_order(samples.classes.keypoints)
        contract = _CONTRACT.format(*_ENTRIES[samples.head])
        self._augmentation = Augmentation(section, contract, _fits)
        self._check(samples)

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        batch = finish_batch(collate([sample]))
        count = len(batch["target"][0]["boxes"])
        image, target = self._augment(batch["image"][0], batch["target"][0])
        return {"image": image, "target": target, "dropped_objects": count - len(target["boxes"])}

    def _augment(self, image: Tensor, before: Target) -> tuple[Tensor, Target]:
        image, after = self._augmentation(*_as_tv_tensors(image, before))
        height, width = image.shape[1:]
        limits = torch.tensor([width, height, width, height])
        boxes = _plain(after["boxes"]).float().clamp(min=0).minimum(limits)
        is_kept = (boxes[:, 2:] - boxes[:, :2] >= _SMALLEST_BOX).all(1)
        target = {"boxes": boxes, "labels": _plain(after["labels"])}
        if "masks" in before:
            target["masks"] = _plain(after["masks"]).to(torch.uint8)
            is_kept &= target["masks"].flatten(1).any(1).bool()
        else:
            target["keypoints"] = self._moved_keypoints(after, limits[:2])
        return as_float_image(image), {name: values[is_kept] for name, values in target.items()}

    def _moved_keypoints(self, target: Target, limits: Tensor) -> Tensor:
        """Return (n, K, 3). Points outside the image are unlabelled, and a flip swaps the sides."""
        points = _plain(target["keypoints"]).float() + _PIXEL_CENTRE
        is_labelled = ((points >= 0) & (points <= limits)).all(2) & (target["visibility"] > 0)
        points = torch.cat([points, target["visibility"][..., None]], dim=2)
        points = points.where(is_labelled[..., None], 0)
        if "corners" not in target or not _is_mirrored(_plain(target["corners"])):
            return points
        if self._mirror is None:
            raise AugmentError(
                f"{AUGMENT_KEY} flips images, but not every keypoint has a partner on the other "
                "side to swap with. Leave the flip out."
            )
        return points[:, self._mirror]

    def _check(self, samples: TrainSamples) -> None:
        """Try the transform. The second object is empty, so a transform that drops objects does."""
        side, count = min(samples.sizes.short_sides), len(samples.classes.keypoints)
        image = dummy_images(3, side, side)
        target = {
            "boxes": torch.tensor([[0.25, 0.25, 0.75, 0.75], [0.5, 0.5, 0.5, 0.5]]) * side,
            "labels": torch.ones(2, dtype=torch.int64),
        }
        if samples.head == "mask":
            target["masks"] = torch.ones(2, side, side, dtype=torch.uint8)
        else:
            target["keypoints"] = torch.tensor([side / 2, side / 2, 2]).repeat(2, count, 1)
        self._augmentation.check(*_as_tv_tensors(image, target))
        if "keypoints" in target and self._mirror is None:
            with generators_restored(torch.device("cpu")):
                try:
                    for _ in range(_TRIES_FOR_A_FLIP):
                        self._augment(image, target)
                except AugmentError as error:
                    raise UserError(str(error)) from None


def _as_tv_tensors(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    """Return copies, as a transform may work in place, of the types that v2 transforms move."""
    size = height, width = image.shape[1], image.shape[2]
    wrapped = {
        "boxes": tv_tensors.BoundingBoxes(target["boxes"].clone(), format="XYXY", canvas_size=size),
        "labels": target["labels"].clone(),
    }
    if "masks" in target:
        wrapped["masks"] = tv_tensors.Mask(target["masks"].clone())
    else:
        points = target["keypoints"][..., :2] - _PIXEL_CENTRE
        corners = torch.tensor([[0.0, 0.0], [width - 1, 0.0], [0.0, height - 1]])
        wrapped["keypoints"] = tv_tensors.KeyPoints(points, canvas_size=size)
        wrapped["visibility"] = target["keypoints"][..., 2].clone()
        # No transform says whether it flipped. These three then turn the other way round.
        wrapped["corners"] = tv_tensors.KeyPoints(corners, canvas_size=size)
    return tv_tensors.Image(image.clone()), wrapped


def _is_mirrored(corners: Tensor) -> bool:
    across, down = corners[1:] - corners[0]
    return bool(across[0] * down[1] < across[1] * down[0])


def _fits(image: Any, target: Any) -> bool:
    if not (is_image(image) and isinstance(target, Mapping)):
        return False
    of_head = ["masks"] if "masks" in target else ["keypoints", "visibility"]
    entries: list[Any] = [target.get(name) for name in ("boxes", "labels", *of_head)]
    return (
        all(isinstance(x, Tensor) and x.shape[:1] == entries[0].shape[:1] for x in entries)
        and getattr(target["boxes"], "format", None) in (None, tv_tensors.BoundingBoxFormat.XYXY)
        and ("masks" not in target or target["masks"].shape[1:] == image.shape[1:])
    )


def _plain(values: Tensor) -> Tensor:
    return values.as_subclass(Tensor)
