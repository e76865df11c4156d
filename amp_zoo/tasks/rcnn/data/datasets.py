"""Load the data, and make the samples that workers hand to the device.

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
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_zoo.data import rng
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import resize
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data import coco_layout, penn_fudan, synthetic
from amp_zoo.tasks.rcnn.data.coco_file import CocoFile, read_coco
from amp_zoo.tasks.rcnn.data.packed import release_freed_memory
from amp_zoo.tasks.rcnn.data.scenes import (
    Classes,
    Head,
    Instance,
    Scene,
    Scenes,
    Split,
    decode_mask,
)
from amp_zoo.tasks.rcnn.data.skeleton import mirror_order

log = logging.getLogger(__name__)

_ASPECT_EDGES = [2 ** (step / 3) for step in range(-3, 4)]


class DataSource:
    """Loads the data that a config names. It can give the classes before it looks for any image.

    `trained_classes` are those of a trained model, which the data must then fit.
    """

    def __init__(self, config: DataConfig, head: Head, trained_classes: Classes | None) -> None:
        self._config, self._head, self._trained_classes = config, head, trained_classes

    @functools.cached_property
    def _annotations(self) -> CocoFile:
        require_path(self._config.root, "data.root")  # now, and not after a long read
        return self._read(self._config.annotations, "data.annotations", self._trained_classes)

    def _read(self, path: Path | None, key: str, classes: Classes | None) -> CocoFile:
        coco = read_coco(require_path(path, key), self._head, self._config.crowds_as_objects)
        return coco.for_classes(classes) if classes else coco

    def classes(self) -> Classes:
        """Return the data's classes, which decide the sizes of the model's heads."""
        if self._config.name == "coco":
            return self._trained_classes or self._annotations.classes
        is_real = self._config.name == "penn_fudan"
        return penn_fudan.PEDESTRIANS if is_real else synthetic.CLASSES[self._head]

    def match(self, trained: Classes) -> dict[int, int | str]:
        """Give the data a trained model's labels, by name. Return the data's id for each label."""
        if self._config.name != "coco":
            self._require(trained)
            return dict(enumerate(trained.ids, 1))
        self._annotations, self._trained_classes = self._annotations.for_classes(trained), trained
        return self._annotations.category_ids

    def _require(self, trained: Classes | None) -> None:
        if trained not in (None, self.classes()):
            names = ", ".join(self.classes().names)
            raise UserError(
                f"data={self._config.name} does not have the model's classes, but {names}."
            )

    def load_data(self, broken: BrokenFiles, record: DataRecord) -> Split:
        """Find the images to train on, and those to score."""
        config, reader = self._config, ImageReader(broken, self._config.white_level)
        self._require(self._trained_classes)
        if config.name == "penn_fudan":
            split = penn_fudan.find_split(config, reader, record)
        elif config.name != "coco":
            log.info(
                "Data: synthetic %s on real photos. Validation uses other photos.", config.name
            )
            return synthetic.synthetic_split(self._head, config.val_samples)
        elif config.val_annotations:
            train = self._annotations if record.needs_training_data else None
            validation = self._read(config.val_annotations, "data.val_annotations", self.classes())
            split = coco_layout.split_as_given(config, train, validation, reader, record)
        else:
            split = coco_layout.split_by_seed(config, self._annotations, reader, record)
        release_freed_memory()
        log.info(
            "Data: %d images to train on, %d to score, %d classes.",
            *(len(split.train), len(split.validation), len(split.classes.ids)),
        )
        return split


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

    def __init__(self, split: Split, head: Head, config: DataConfig) -> None:
        self.scenes, self.classes = split.train, split.classes
        self.head, self.config = head, config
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
    config: DataConfig

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = self.scenes[index]
        pixels = network_image(scene.image, self.config.test_short_side, self.config.max_side)
        target = GroundTruth(tuple(scene.image.shape[1:]), scene.instances)
        return {"pixels": pixels, "target": target}
