"""Find the images and instance maps of the Penn-Fudan layout, and split them."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy import ndimage

from amp_zoo.data.broken_files import checked_at_the_start
from amp_zoo.data.decoding import read_header
from amp_zoo.data.files import match_files
from amp_zoo.data.label_maps import read_instance_map
from amp_zoo.data.orientation import LabelledImageReader
from amp_zoo.data.reader import ImageReader, list_images
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import (
    Sample,
    Splitter,
    evenly_spaced,
    sample_of,
    seeded_choice,
    seeded_rule,
)
from amp_zoo.errors import require_path
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data.scenes import Boxes, Classes, Instance, Scene, Split

PEDESTRIANS = Classes([1], ["person"])
_MEASURED_MAPS = 200  # each must be decoded

Pairs = list[tuple[Path, Path]]  # each an image and its instance map


@dataclasses.dataclass(frozen=True)
class InstanceMapScenes:
    """Reads images with instance maps, in which 0 is background and each other value one object."""

    files: Pairs
    reader: LabelledImageReader
    config: DataConfig

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Scene:
        image_path, map_path = self.files[index]
        ids = read_instance_map(map_path, self.reader.images, self.config.label_values)
        image = self.reader.read(image_path, ids.shape)
        return Scene(image, [Instance.from_mask(1, ids == x) for x in np.unique(ids) if x])

    def aspect_ratios(self) -> list[float]:
        ratios = [1.0] * len(self.files)
        for index, (_, path) in enumerate(self.files):
            with self.reader.images.broken.skippable():
                height, width = read_header(path).upright_size
                ratios[index] = width / height
        return ratios

    def boxes(self) -> Boxes | None:
        sizes, image_sizes, most = [], [], 0
        for _, path in evenly_spaced(self.files, _MEASURED_MAPS):
            with self.reader.images.broken.checking_early():
                ids = read_instance_map(path, self.reader.images, self.config.label_values)
                values = np.union1d(ids, [0])  # a colour's id may be in the millions
                objects = ndimage.find_objects(values.searchsorted(ids))
                sizes += [(x.stop - x.start, y.stop - y.start) for y, x in objects]
                image_sizes += [ids.shape] * len(objects)
                most = max(most, len(objects))
        return Boxes(np.array(sizes), np.array(image_sizes), most) if sizes else None


def find_split(config: DataConfig, reader: ImageReader, record: DataRecord) -> Split:
    """Pair images with their masks. Without `val_root`, the last by name are held out."""

    def last_by_name(count: int) -> set[int]:
        held_out = round(config.val_share * count)
        if 0 < held_out < count:
            return set(range(count - held_out, count))
        return seeded_choice(count, config.val_share, config.split_seed)

    trained: Pairs = []
    if config.val_root:
        samples: list[Sample] = []
        if record.needs_training_data:
            trained, samples = _find(config.root, "data.root", reader)
        scored, scored_samples = _find(config.val_root, "data.val_root", reader)
        splitter = Splitter(record, config.root, f"data.val_root={config.val_root}")
        train, validation = splitter.given(samples, scored_samples)
    else:
        splitter = Splitter(record, config.root, seeded_rule(config.val_share, config.split_seed))
        scored, samples = _find(config.root, "data.root", reader, splitter.unneeded())
        train, validation = splitter.hold_out(samples, last_by_name)
        trained = scored

    def scenes(pairs: Pairs, indices: list[int]) -> InstanceMapScenes:
        labelled = LabelledImageReader(reader, pairs, config.ignore_exif)
        chosen = [pairs[index] for index in indices]
        for _, path in checked_at_the_start(chosen):
            with reader.broken.checking_early():
                read_instance_map(path, reader, config.label_values)
        labelled.check(chosen)
        return InstanceMapScenes(chosen, labelled, config)

    return Split(
        PEDESTRIANS,
        scenes(trained, train if record.needs_training_data else []),
        scenes(scored, evenly_spaced(validation, config.val_samples)),
    )


def _find(
    root: Path | None, key: str, reader: ImageReader, unneeded: Collection[str] = ()
) -> tuple[Pairs, list[Sample]]:
    root = require_path(root, key)
    images, maps = root / "PNGImages", root / "PedMasks"
    image_files, map_files = list_images(images, key), list_images(maps, key)
    pairs = match_files(image_files, images, map_files, maps, reader.broken, "_mask", unneeded)
    return pairs, [sample_of(image, images, instance_map) for image, instance_map in pairs]
