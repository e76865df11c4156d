"""From scenes to what torchvision's models take.

A finished batch has an `image` (3, h, w) in [0, 1] for each sample, at the network's size. To train
it has a `target` of that size; to be scored it has the `truth` in the file's own pixels.
Workers hand over uint8 images and masks. `finish_batch` enlarges and flips them on the device.
"""

import bisect
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data import rng
from amp_zoo.data.images import resize, to_float
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.rcnn import layouts, synthetic
from amp_zoo.tasks.rcnn.coco_file import CocoFile, read_coco
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.scenes import Classes, Head, Instance, Scene, Scenes, Split, decode_mask
from amp_zoo.tasks.rcnn.skeleton import mirror_order

log = logging.getLogger(__name__)

_ASPECT_EDGES = [2 ** (step / 3) for step in range(-3, 4)]


class DataSource:
    """The data that a config names. Its classes can be known before any image is looked for.

    `trained_classes` are those of a trained model, which the data must then fit.
    """

    def __init__(self, config: DataConfig, head: Head, trained_classes: Classes | None) -> None:
        self._config, self._head, self._trained_classes = config, head, trained_classes

    @functools.cached_property
    def _annotations(self) -> CocoFile:
        require_path(self._config.root, "data.root")  # now, and not after a long read
        path = require_path(self._config.annotations, "data.annotations")
        return read_coco(path, self._head, self._trained_classes)

    def classes(self) -> Classes:
        if self._config.name == "coco":
            return self._annotations.classes
        is_real = self._config.name == "penn_fudan"
        return layouts.PEDESTRIANS if is_real else synthetic.CLASSES[self._head]

    def find_split(self, broken: BrokenFiles) -> Split:
        """Find the images to train on, and those to score."""
        config, head = self._config, self._head
        if self._trained_classes not in (None, self.classes()):
            names = ", ".join(self.classes().names)
            raise UserError(f"data={config.name} does not have the model's classes, but {names}.")
        if config.name == "coco":
            split = layouts.find_coco(config, head, self._annotations, broken)
        elif config.name == "penn_fudan":
            split = layouts.find_penn_fudan(config, broken)
        else:
            log.info(
                "Data: synthetic %s on real photos. Validation uses other photos.", config.name
            )
            return synthetic.drawn_split(head, config.val_samples)
        log.info(
            "Data: %d pictures to train on, %d to score, %d classes.",
            *(len(split.train), len(split.validation), len(split.classes.ids)),
        )
        return split


def collate(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Pictures differ in size, so a batch holds lists. The model pads them."""
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def finish_batch(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Make images and masks ready for the model, on their device. Float images pass through."""
    finished = {key: values for key, values in batch.items() if key != "loaded"}
    if "loaded" in batch:
        finished["image"] = [x.image() for x in batch["loaded"]]
        finished["target"] = [
            target if x.mask_columns is None else target | {"masks": x.masks()}
            for target, x in zip(batch["target"], batch["loaded"], strict=True)
        ]
    finished["image"] = [x if x.is_floating_point() else to_float(x) for x in finished["image"]]
    return finished


class Loaded(NamedTuple):
    """A training image and its masks, laid out as they were decoded, and what is left to do."""

    pixels: Tensor  # uint8 (H, W, 3)
    mask_columns: Tensor | None  # uint8 (objects, W, H)
    size: tuple[int, ...]  # the network's
    is_flipped: bool

    def image(self) -> Tensor:
        image = resize(self.pixels.permute(2, 0, 1), self.size)
        return image.flip(-1) if self.is_flipped else image

    def masks(self) -> Tensor:
        assert self.mask_columns is not None
        masks = _resize_masks(self.mask_columns.mT, self.size)
        return masks.flip(-1) if self.is_flipped else masks


def load_scene(scene: Scene, size: tuple[int, ...], head: Head, is_flipped: bool) -> Loaded:
    """Shrink a scene that is larger than `size` now: a large photo's masks fill the memory."""
    stored = tuple(scene.image.shape[1:])
    handed = min(stored, size, key=math.prod)
    columns = None
    if head == "mask":
        objects = _objects(scene)
        columns = torch.empty(len(objects), *handed[::-1], dtype=torch.uint8)
        for index, instance in enumerate(objects):
            columns[index] = _resize_masks(decode_mask(instance.rle(stored)), handed).T
    return Loaded(resize(scene.image, handed).permute(1, 2, 0), columns, size, is_flipped)


def _objects(scene: Scene) -> list[Instance]:
    return [instance for instance in scene.instances if not instance.is_crowd]


def _resize_masks(masks: Tensor, size: tuple[int, ...]) -> Tensor:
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
    """Scale uint8 (3, H, W) to `short_side`, or less if its long side would pass `max_side`."""
    return resize(image, _network_size(image, short_side, max_side))


def make_target(
    scene: Scene, size: tuple[int, ...], head: Head, classes: Classes
) -> dict[str, Tensor]:
    """The boxes, labels and keypoints of all but crowds, for the image resized to `size`."""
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
    left, top, right, bottom = target["boxes"].unbind(1)
    flipped = target | {"boxes": torch.stack([width - right, top, width - left, bottom], dim=1)}
    if "keypoints" in target:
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
        size = _network_size(scene.image, rng.choice(config.short_sides), config.max_side)
        target, is_flipped = make_target(scene, size, self.head, self.classes), False
        if self.mirror is not None and rng.bernoulli(0.5):
            target, is_flipped = flip_target(target, size[1], self.mirror), True
        return {"loaded": load_scene(scene, size, self.head, is_flipped), "target": target}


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
