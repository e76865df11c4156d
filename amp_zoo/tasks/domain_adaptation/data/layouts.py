"""Find the source, target and validation images. The target's labels are never looked for."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.files import match_files
from amp_zoo.data.label_maps import LabelMapReader
from amp_zoo.data.orientation import LabelledImageReader
from amp_zoo.data.reader import ImageReader, list_images
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import Sample, Splitter, evenly_spaced, sample_of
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

Pairs = list[tuple[Path, Path]]  # each an image and its label map


class Images(Protocol):
    """A sequence of unlabelled images."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Tensor:
        """Return an image (3, H, W)."""


class LabelledImages(Protocol):
    """A sequence of images with their label maps."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Tensor, Tensor]:
        """Return (3, H, W) and its classes, uint8 (H, W), with `IGNORED` where unlabelled."""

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
    reader: ImageReader

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        return self.reader.read(self.files[index])


class LabelledFiles:
    """Reads pairs of an image and its label map. `classes` has the class of each stored id."""

    def __init__(
        self, files: Pairs, classes: np.ndarray, maps: LabelMapReader, config: DataConfig
    ) -> None:
        self.files, self.classes, self.maps = files, classes, maps
        self.reader = reader = maps.images
        self.labelled = None  # some of GTA5's frames differ in size from their labels
        if config.name == "label_folders":
            self.labelled = LabelledImageReader(reader, files, config.ignore_exif)
            self.labelled.check(files)
        else:
            reader.check([image for image, _ in files])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path, labels = self.files[index][0], self.labels(index)
        if self.labelled is None:
            return self.reader.read(path), labels
        return self.labelled.read(path, tuple(labels.shape)), labels

    def labels(self, index: int) -> Tensor:
        """Read a label map, and turn its stored ids into classes, uint8 (H, W)."""
        path = self.files[index][1]
        ids = self.maps.read(path)
        labels = self.classes.take(ids, mode="clip")
        if labels.min() == _UNKNOWN or ids.min() < 0:
            unknown = ids[(labels == _UNKNOWN) | (ids < 0)]
            raise UserError(
                f"{path} holds the id {int(unknown[0])}, which is neither one of "
                "data.class_names (counted from 0) nor data.ignore_index."
            )
        return torch.from_numpy(labels.astype(np.uint8))


def find_domains(config: DataConfig, reader: ImageReader, record: DataRecord) -> Domains:
    """List the files of `data=label_folders` or `data=gta5_cityscapes`."""
    is_own = config.name == "label_folders"
    source: Pairs = []
    target: list[Path] = []
    trained: list[Sample] = []
    if record.needs_training_data:
        source_root, target_root = _folder(config, "source"), _folder(config, "target")
        source = _pair(source_root, "data.source", reader.broken)
        images = target_root / ("images" if is_own else "leftImg8bit/train")
        target = reader.find(images, "data.target")
        trained = _samples("source", source_root, source)
        trained += _samples("target", target_root, [(image, None) for image in target])
    root = _folder(config, "validation")
    if is_own:
        classes = _class_table(range(len(config.class_names)), _UNKNOWN, config.ignore_index)
        scored = _pair(root, "data.validation", reader.broken)
    else:
        classes = _class_table(list(CITYSCAPES_CLASSES), IGNORED, None)
        scored = _cityscapes_validation(root, reader.broken)
    splitter = Splitter(record, config.root, f"data.validation={root}")
    train, validation = splitter.given(trained, _samples("validation", root, scored))
    source, target = (
        [source[index] for index in train if index < len(source)],
        [target[index - len(source)] for index in train if index >= len(source)],
    )
    scored = [scored[index] for index in evenly_spaced(validation, config.val_samples)]
    is_id, is_binary = classes[:256] != _UNKNOWN, len(config.class_names) == 2
    maps = LabelMapReader(reader, is_id, is_binary, config.label_values)
    return Domains(
        LabelledFiles(source, classes, maps, config),
        ImageFiles(target, reader),
        LabelledFiles(scored, classes, maps, config),
    )


def _folder(config: DataConfig, key: str) -> Path:
    folder = Path(os.path.expanduser(getattr(config, key)))  # noqa: PTH111
    if not folder.is_absolute():
        folder = require_path(config.root, "data.root") / folder
    return require_path(folder, f"data.{key}")


def _samples(domain: str, root: Path, files: Sequence[tuple[Path, Path | None]]) -> list[Sample]:
    samples = (sample_of(image, root, labels) for image, labels in files)
    return [sample._replace(name=f"{domain}/{sample.name}") for sample in samples]


def _class_table(ids: Sequence[int], others: int, ignore_index: int | None) -> np.ndarray:
    """Return a lookup table from stored id to class, in which ids not listed get `others`."""
    table = np.full(2**16 + 1, others, dtype=np.int16)
    table[list(ids)] = np.arange(len(ids))
    if ignore_index is not None and 0 <= ignore_index < 2**16:
        table[ignore_index] = IGNORED
    return table


def _pair(root: Path, key: str, broken: BrokenFiles) -> Pairs:
    images, labels = root / "images", root / "labels"
    return match_files(list_images(images, key), images, list_images(labels, key), labels, broken)


def _cityscapes_validation(root: Path, broken: BrokenFiles) -> Pairs:
    images, pairs = root / "leftImg8bit/val", []
    for image in list_images(images, "data.validation"):
        name = f"{image.stem.removesuffix('_leftImg8bit')}_gtFine_labelIds.png"
        labels = root / "gtFine/val" / image.relative_to(images).with_name(name)
        pairs.append((image, labels))
    missing = {labels for _, labels in pairs if not labels.exists()}
    broken.leave_out_missing(sorted(missing), len(pairs), "data.validation lacks")
    return [pair for pair in pairs if pair[1] not in missing]
