"""Find the source, target and validation images. The target's labels are never looked for."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import match_files
from amp_zoo.data.images import find_images, read_image, read_label_array
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED

# The raw ids, which GTA5 shares, of the 19 classes that are scored.
CITYSCAPES_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic_light",
    20: "traffic_sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_UNKNOWN = -1


class Images(Protocol):
    """A sequence of unlabelled images."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Tensor:
        """Return an image, uint8 (3, H, W)."""


class LabelledImages(Protocol):
    """A sequence of images with their label maps."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Tensor, Tensor]:
        """Return uint8 (3, H, W) and its classes, uint8 (H, W), with `IGNORED` where unlabelled."""

    def labels(self, index: int, /) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Domains:
    """The labelled source, the unlabelled target, and labelled target images for scoring."""

    source: LabelledImages
    target: Images
    validation: LabelledImages


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    files: Sequence[Path]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        return read_image(self.files[index])


@dataclasses.dataclass(frozen=True)
class LabelledFiles:
    files: Sequence[tuple[Path, Path]]
    classes: np.ndarray  # the class of each stored id
    sizes_may_differ: bool = False  # as they do in some of GTA5's frames

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, labels = read_image(self.files[index][0]), self.labels(index)
        if image.shape[1:] != labels.shape and not self.sizes_may_differ:
            raise UserError(f"{self.files[index][1]} differs in size from its image.")
        return image, labels

    def labels(self, index: int) -> Tensor:
        """Read a label map, and turn its stored ids into classes, uint8 (H, W)."""
        path = self.files[index][1]
        ids = read_label_array(path)
        labels = self.classes.take(ids, mode="clip")
        if labels.min() == _UNKNOWN or ids.min() < 0:
            unknown = ids[(labels == _UNKNOWN) | (ids < 0)]
            raise UserError(
                f"{path} holds the id {int(unknown[0])}, which is neither one of "
                "data.class_names (counted from 0) nor data.ignore_index."
            )
        return torch.from_numpy(labels.astype(np.uint8))


def find_domains(config: DataConfig, broken: BrokenFiles) -> Domains:
    """List the files of `data=label_folders` or `data=gta5_cityscapes`."""
    root = require_path(config.root, "data.root")
    source, target, validation = (
        require_path(root / os.path.expanduser(getattr(config, key)), f"data.{key}")  # noqa: PTH111
        for key in ("source", "target", "validation")
    )
    source_files = _pair(source / "images", source / "labels", "data.source", broken)
    if config.name == "label_folders":
        classes = _class_table(range(len(config.class_names)), _UNKNOWN, config.ignore_index)
        target_files = find_images(target / "images", "data.target", broken)
        scored = _pair(validation / "images", validation / "labels", "data.validation", broken)
    else:
        classes = _class_table(list(CITYSCAPES_CLASSES), IGNORED, None)
        target_files = find_images(target / "leftImg8bit/train", "data.target", broken)
        scored = _cityscapes_validation(validation, broken)
    return Domains(
        LabelledFiles(source_files, classes, sizes_may_differ=config.name == "gta5_cityscapes"),
        ImageFiles(target_files),
        LabelledFiles(evenly_spaced(scored, config.val_samples), classes),
    )


def _class_table(ids: Sequence[int], others: int, ignore_index: int | None) -> np.ndarray:
    """Return a lookup table from stored id to class, in which ids not listed get `others`."""
    table = np.full(2**16 + 1, others, dtype=np.int16)
    table[list(ids)] = np.arange(len(ids))
    if ignore_index is not None and 0 <= ignore_index < 2**16:
        table[ignore_index] = IGNORED
    return table


def _pair(images: Path, labels: Path, key: str, broken: BrokenFiles) -> list[tuple[Path, Path]]:
    image_files, label_files = find_images(images, key, broken), find_images(labels, key, broken)
    return match_files(image_files, images, label_files, labels, broken)


def _cityscapes_validation(root: Path, broken: BrokenFiles) -> list[tuple[Path, Path]]:
    images, pairs = root / "leftImg8bit/val", []
    for image in find_images(images, "data.validation", broken):
        name = f"{image.stem.removesuffix('_leftImg8bit')}_gtFine_labelIds.png"
        labels = root / "gtFine/val" / image.relative_to(images).with_name(name)
        pairs.append((image, labels))
    missing = {labels for _, labels in pairs if not labels.exists()}
    broken.leave_out_missing(sorted(missing), len(pairs), "data.validation lacks")
    return [pair for pair in pairs if pair[1] not in missing]
