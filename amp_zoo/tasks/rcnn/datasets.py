"""From scenes to what torchvision's models take.

A sample has an `image` (3, h, w) in [0, 1] at the network's size. To train it has a `target` of
that size; to be scored it has the `truth` in the file's own pixels.
"""

import bisect
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.data import draws
from amp_zoo.data.images import resize, to_float
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn import layouts, synthetic
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.scenes import Classes, Head, Instance, Scene, Scenes, Split, decode_mask
from amp_zoo.tasks.rcnn.skeleton import mirror_order

log = logging.getLogger(__name__)

_ASPECT_EDGES = [2 ** (step / 3) for step in range(-3, 4)]


def find_split(config: DataConfig, head: Head, classes: Classes | None) -> Split:
    """`classes` are those of a trained model, which the data must then fit."""
    if config.name == "coco":
        split = layouts.find_coco(config, head, classes)
    elif config.name == "penn_fudan":
        split = layouts.find_penn_fudan(config, classes)
    else:
        split = synthetic.drawn_split(head, config.val_samples)
        if classes not in (None, split.classes):
            raise UserError(f"data={config.name} does not have the model's classes.")
        log.info("Data: synthetic %s on real photos. Validation uses other photos.", config.name)
        return split
    log.info(
        "Data: %d pictures to train on, %d to score, %d classes.",
        *(len(split.train), len(split.validation), len(split.classes.ids)),
    )
    return split


def collate(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Pictures differ in size, so a batch holds lists. The model pads them."""
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def network_image(image: Tensor, short_side: int, max_side: int) -> Tensor:
    size = image.shape[1:]
    scale = min(short_side / min(size), max_side / max(size))
    return to_float(resize(image, tuple(max(1, round(side * scale)) for side in size)))


def make_target(
    scene: Scene, size: tuple[int, ...], head: Head, classes: Classes
) -> dict[str, Tensor]:
    """The scene's objects, without crowds, for its picture resized to `size`."""
    objects = [instance for instance in scene.instances if not instance.is_crowd]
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
    if head == "mask":
        masks = [_resized_mask(x, stored, size) for x in objects]
        target["masks"] = torch.stack(masks) if masks else torch.zeros(0, *size, dtype=torch.uint8)
    else:
        points = torch.tensor([x.keypoints for x in objects]).view(-1, len(classes.keypoints), 3)
        target["keypoints"] = torch.cat([points[..., :2] * scale, points[..., 2:]], dim=-1)
    return target


def _resized_mask(instance: Instance, stored: tuple[int, ...], size: tuple[int, ...]) -> Tensor:
    mask = decode_mask(instance.rle(stored))
    return (resize(255 * mask[None], size)[0] > 127).to(torch.uint8)


def flip_target(target: dict[str, Tensor], width: int, order: Sequence[int]) -> dict[str, Tensor]:
    left, top, right, bottom = target["boxes"].unbind(1)
    flipped = target | {"boxes": torch.stack([width - right, top, width - left, bottom], dim=1)}
    if "masks" in target:
        flipped["masks"] = target["masks"].flip(-1)
    else:
        points = target["keypoints"][:, list(order)]
        points[..., 0] = width - points[..., 0]
        flipped["keypoints"] = points * (points[..., 2:] > 0)  # unlabelled points stay at zero
    return flipped


class TrainSamples:
    def __init__(self, split: Split, head: Head, config: DataConfig) -> None:
        self.scenes, self.classes, self.head, self.config = split.train, split.classes, head, config
        self.mirror: list[int] | None = None  # None: never flip
        if config.flip:
            self.mirror = mirror_order(self.classes.keypoints) if head == "keypoint" else []
        ratios = self.scenes.aspect_ratios() if config.group_by_aspect else None
        self.groups = ratios and [bisect.bisect_right(_ASPECT_EDGES, ratio) for ratio in ratios]

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene, config = self.scenes[index], self.config
        image = network_image(scene.image, draws.choice(config.short_sides), config.max_side)
        target = make_target(scene, image.shape[1:], self.head, self.classes)
        if self.mirror is not None and draws.chance(0.5):
            image, target = image.flip(-1), flip_target(target, image.shape[-1], self.mirror)
        return {"image": image, "target": target}


@dataclasses.dataclass(frozen=True)
class Truth:
    size: tuple[int, ...]
    instances: Sequence[Instance]


@dataclasses.dataclass(frozen=True)
class ValidationSamples:
    scenes: Scenes
    config: DataConfig

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = self.scenes[index]
        image = network_image(scene.image, self.config.test_short_side, self.config.max_side)
        return {"image": image, "truth": Truth(tuple(scene.image.shape[1:]), scene.instances)}
