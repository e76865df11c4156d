"""Make the samples that workers hand to the device.

Images differ in size, so each key of a batch holds a list, with one entry for each sample. Workers
hand over uint8 (`scene_pixels` in training, else `pixels`), which `transfer.finish_batch` turns
into these keys:

image: float (3, h, w) in [0, 1], at the network's size
target, in training: torchvision's dict for n objects, in the image's pixels
    boxes (n, 4), as left, top, right and bottom
    labels (n,), counted from 1
    masks, uint8 (n, h, w), or keypoints (n, K, 3), as x, y and visibility
target, in validation: a `GroundTruth`, in the pixels of the image's file
"""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_zoo.data import rng
from amp_zoo.data.images import resize
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data.poses import augment_poses
from amp_zoo.tasks.rcnn.data.scenes import (
    Classes,
    Head,
    Instance,
    Scene,
    Scenes,
    Split,
    decode_mask,
)
from amp_zoo.tasks.rcnn.data.skeleton import flip_order
from amp_zoo.tasks.rcnn.sizes import Sizes

_ASPECT_EDGES = [2 ** (step / 3) for step in range(-3, 4)]


def collate(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Gather each key's values in a list, since images differ in size. The model pads them."""
    return {key: [sample[key] for sample in samples] for key in samples[0]}


class ScenePixels(NamedTuple):
    """A training image and its masks as they were decoded, with the resize and flip still to do."""

    pixels: Tensor  # (H, W, 3): uint8, or float from a file of more than 8 bits
    mask_columns: Tensor | None  # uint8 (objects, W, H)
    size: tuple[int, ...]  # the height and width that the network gets
    is_flipped: bool


def load_scene(scene: Scene, size: tuple[int, ...], head: Head, is_flipped: bool) -> ScenePixels:
    """Decode a scene's masks, and pack them with its image for the device.

    A scene that is larger than `size` is shrunk here, since a large photo's masks would fill the
    memory.
    """
    stored = tuple(scene.image.shape[1:])
    loaded_size = min(stored, size, key=math.prod)
    columns = None
    if head == "mask":
        objects = _objects(scene)
        columns = torch.empty(len(objects), *loaded_size[::-1], dtype=torch.uint8)
        for index, instance in enumerate(objects):
            columns[index] = resize_masks(decode_mask(instance.rle(stored)), loaded_size).T
    return ScenePixels(resize(scene.image, loaded_size).permute(1, 2, 0), columns, size, is_flipped)


def _objects(scene: Scene) -> list[Instance]:
    return [instance for instance in scene.instances if not instance.is_crowd]


def resize_masks(masks: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize uint8 (..., H, W) of zeros and ones."""
    if masks.shape[-2:] == tuple(size):
        return masks
    grey = resize(255 * masks.contiguous().unsqueeze(-3), size).squeeze(-3)
    return (grey > 127).to(torch.uint8)


def _network_size(image: Tensor, short_side: int, max_side: int) -> tuple[int, ...]:
    size = image.shape[1:]
    scale = min(short_side / min(size), max_side / max(size))
    return tuple(max(1, round(side * scale)) for side in size)


def network_image(image: Tensor, short_side: int, max_side: int) -> Tensor:
    """Scale (3, H, W) to `short_side`, or less if its long side would pass `max_side`."""
    return resize(image, _network_size(image, short_side, max_side))


def make_target(
    scene: Scene, size: tuple[int, ...], head: Head, classes: Classes
) -> dict[str, Tensor]:
    """Return the boxes, labels and keypoints of all but crowds, for the image resized to `size`."""
    objects = _objects(scene)
    (height, width), stored = size, tuple(scene.image.shape[1:])
    scale = torch.tensor([width / stored[1], height / stored[0]])
    corner, extent = torch.tensor([x.box for x in objects]).view(-1, 2, 2).unbind(1)
    corners = (torch.stack([corner, corner + extent], dim=1) * scale).clamp(min=0)
    corners = corners.minimum(torch.tensor([width, height]))
    corners[:, 1] = corners[:, 1].maximum(corners[:, 0] + 0.01)  # the model refuses an empty box
    target = {
        "boxes": corners.flatten(1),
        "labels": torch.tensor([x.label for x in objects], dtype=torch.int64),
    }
    if head == "keypoint":
        points = torch.tensor([x.keypoints for x in objects]).view(-1, len(classes.keypoints), 3)
        target["keypoints"] = torch.cat([points[..., :2] * scale, points[..., 2:]], dim=-1)
    return target


def flip_target(target: dict[str, Tensor], width: int, order: Sequence[int]) -> dict[str, Tensor]:
    """Flip boxes and keypoints horizontally. `order` swaps the left and right keypoints."""
    left, top, right, bottom = target["boxes"].unbind(1)
    flipped = target | {"boxes": torch.stack([width - right, top, width - left, bottom], dim=1)}
    if "keypoints" in target:
        points = target["keypoints"][:, list(order)]
        points[..., 0] = width - points[..., 0]
        flipped["keypoints"] = points * (points[..., 2:] > 0)  # unlabelled points stay at zero
    return flipped


class TrainSamples:
    """Gives each training scene with a random size and flip. `groups` batches by aspect ratio."""

    def __init__(self, split: Split, head: Head, config: DataConfig, sizes: Sizes) -> None:
        self.scenes, self.classes = split.train, split.classes
        self.head, self.config, self.sizes = head, config, sizes
        self.mirror = flip_order(self.classes.keypoints, config.flip)  # None: never flip
        ratios = self.scenes.aspect_ratios() if config.group_by_aspect else None
        self.groups = ratios and [bisect.bisect_right(_ASPECT_EDGES, ratio) for ratio in ratios]

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene, sizes = self.scenes[index], self.sizes
        if self.config.augment:
            scene = augment_poses(scene, self.config.augment)
        size = _network_size(scene.image, rng.choice(sizes.short_sides), sizes.max_side)
        target = make_target(scene, size, self.head, self.classes)
        is_flipped = False
        if self.mirror is not None and rng.bernoulli(0.5):
            target, is_flipped = flip_target(target, size[1], self.mirror), True
        return {"scene_pixels": load_scene(scene, size, self.head, is_flipped), "target": target}


@dataclasses.dataclass(frozen=True)
class GroundTruth:
    """An image's annotations, crowds included, in the pixels of its file."""

    size: tuple[int, ...]
    instances: Sequence[Instance]


@dataclasses.dataclass(frozen=True)
class ValidationSamples:
    """Gives an image's `pixels` at the network's size, and its `GroundTruth` as the `target`."""

    scenes: Scenes
    sizes: Sizes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = self.scenes[index]
        pixels = network_image(scene.image, self.sizes.test_short_side, self.sizes.max_side)
        target = GroundTruth(tuple(scene.image.shape[1:]), scene.instances)
        return {"pixels": pixels, "target": target}
