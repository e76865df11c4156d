"""Find the images and annotations of the COCO and Penn-Fudan layouts."""

import dataclasses
import logging
from pathlib import Path, PurePosixPath

from torch import Tensor

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import match_files
from amp_zoo.data.images import find_images, read_image, read_label_map, stored_size
from amp_zoo.data.splits import evenly_spaced, seeded_split
from amp_zoo.errors import UserError, first_few, require_path
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data.coco_file import CocoFile, ImageEntry, read_coco
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Instance, Scene, Split

log = logging.getLogger(__name__)

PEDESTRIANS = Classes([1], ["person"])

CocoImage = tuple[Path, ImageEntry]


@dataclasses.dataclass(frozen=True)
class CocoScenes:
    images: list[CocoImage]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Scene:
        path, entry = self.images[index]
        return Scene(read_as_labelled(path, entry), entry.instances)

    def aspect_ratios(self) -> list[float]:
        return [entry.size[1] / entry.size[0] for _, entry in self.images]


def find_coco(config: DataConfig, head: Head, annotations: CocoFile, broken: BrokenFiles) -> Split:
    """Locate the annotated images, and split them into training and validation scenes."""
    root = require_path(config.root, "data.root")
    train = _locate(annotations.images, root, "data.root", broken)
    if config.val_annotations:
        path = require_path(config.val_annotations, "data.val_annotations")
        images = read_coco(path, head, annotations.classes).images
        validation = _locate(
            images, require_path(config.val_root or root, "data.val_root"), "data.val_root", broken
        )
        shared = sorted({file for file, _ in train} & {file for file, _ in validation})
        if shared and path != config.annotations:
            raise UserError(
                f"data.val_annotations leads to training images: {first_few(shared, 2)}. "
                "Set data.val_root to the folder of the validation images."
            )
    else:
        train, validation = seeded_split(train, config.val_share, config.split_seed)
    if all(instance.is_crowd for _, entry in train for instance in entry.instances):
        raise UserError(f"{config.annotations} has nothing to train on: no object but crowds.")
    usable = [(file, entry) for file, entry in train if _is_worth_training_on(entry, config)]
    if len(usable) < len(train):
        log.info(
            "Left %d images out of training, by data.skip_empty and data.min_keypoints.",
            len(train) - len(usable),
        )
    if crowds := sum(x.is_crowd for _, entry in usable for x in entry.instances):
        log.info("%d crowd annotations are not trained on.", crowds)
    validation = evenly_spaced(validation, config.val_samples)
    return Split(annotations.classes, CocoScenes(usable), CocoScenes(validation))


def read_as_labelled(path: Path, entry: ImageEntry) -> Tensor:
    """Read an image in the orientation in which it was labelled.

    Some tools label the stored pixels and ignore EXIF. The size in the annotations tells which.
    """
    for upright in (True, False):
        if (image := read_image(path, upright)).shape[1:] == entry.size:
            return image
    raise UserError(
        f"{path} is {image.shape[2]}×{image.shape[1]}, but its annotations are for "
        f"{entry.size[1]}×{entry.size[0]}."
    )


def find_listed(
    config: DataConfig, head: Head, classes: Classes, files: list[Path]
) -> dict[Path, tuple[ImageEntry, dict[int, int | str]]]:
    """Look `files` up in the config's annotation files, if those still exist.

    Returns each one's entry, and the category id that its annotation file has for each label.
    """
    listed: dict[Path, tuple[ImageEntry, dict[int, int | str]]] = {}
    for root, path in (
        (config.val_root or config.root, config.val_annotations),
        (config.root, config.annotations),
    ):
        missing = {file for file in files if root and file.is_relative_to(root)} - set(listed)
        if root and path and path.exists() and missing:
            content = read_coco(path, head, classes)
            entries = {_path_of(entry, root): entry for entry in content.images}
            listed |= {x: (entries[x], content.category_ids) for x in missing if x in entries}
    return listed


def _is_worth_training_on(entry: ImageEntry, config: DataConfig) -> bool:
    objects = [x for x in entry.instances if not x.is_crowd and min(x.box[2:]) > 1]
    if config.skip_empty and not objects:
        return False
    return sum(x.labelled_keypoints for x in objects) >= config.min_keypoints


def _path_of(entry: ImageEntry, root: Path) -> Path | None:
    """Return the entry's file below `root`, or None.

    Exports keep folders of the labeller's machine, so leading ones are dropped until a file exists.
    """
    parts = PurePosixPath(entry.file_name.lstrip("/")).parts
    candidates = (root.joinpath(*parts[start:]) for start in range(len(parts)))
    return next(filter(Path.is_file, candidates), None)


def _locate(
    entries: list[ImageEntry], root: Path, key: str, broken: BrokenFiles
) -> list[CocoImage]:
    located = [(_path_of(entry, root), entry) for entry in entries]
    images = [(path, entry) for path, entry in located if path]
    broken.leave_out_missing(
        [x.file_name for path, x in located if not path], len(located), f"{key}: {root} lacks"
    )
    names: dict[Path, str] = {}
    for path, entry in images:
        if (name := names.setdefault(path, entry.file_name)) != entry.file_name:
            raise UserError(f"{key}: {name} and {entry.file_name} would both be read from {path}.")
    broken.check_early(images, _check_stated_size)
    return images


def _check_stated_size(image: CocoImage) -> None:
    if stored_size(image[0]) != image[1].size:
        read_as_labelled(*image)  # it may fit once it is turned


@dataclasses.dataclass(frozen=True)
class InstanceMapScenes:
    """Reads images with instance maps, in which 0 is background and each other value one object."""

    files: list[tuple[Path, Path]]
    broken: BrokenFiles

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Scene:
        image_path, map_path = self.files[index]
        image, ids = read_image(image_path), read_label_map(map_path)
        if image.shape[1:] != ids.shape:
            raise UserError(f"{map_path} differs in size from {image_path}.")
        return Scene(image, [Instance.from_mask(1, (ids == x).numpy()) for x in ids.unique() if x])

    def aspect_ratios(self) -> list[float]:
        ratios = [1.0] * len(self.files)
        for index, (_, path) in enumerate(self.files):
            with self.broken.skippable():
                height, width = stored_size(path)
                ratios[index] = width / height
        return ratios


def find_penn_fudan(config: DataConfig, broken: BrokenFiles) -> Split:
    """Pair images with their masks. Without `val_root`, the last by name are held out."""
    train = _pair_with_maps(require_path(config.root, "data.root"), "data.root", broken)
    if config.val_root:
        validation = _pair_with_maps(config.val_root, "data.val_root", broken)
    elif 0 < (count := round(config.val_share * len(train))) < len(train):
        train, validation = train[:-count], train[-count:]
    else:
        train, validation = seeded_split(train, config.val_share, config.split_seed)
    validation = evenly_spaced(validation, config.val_samples)
    return Split(
        PEDESTRIANS, InstanceMapScenes(train, broken), InstanceMapScenes(validation, broken)
    )


def _pair_with_maps(root: Path, key: str, broken: BrokenFiles) -> list[tuple[Path, Path]]:
    images, maps = root / "PNGImages", root / "PedMasks"
    image_files, map_files = find_images(images, key, broken), find_images(maps, key, broken)
    pairs = match_files(image_files, images, map_files, maps, broken, "_mask")
    broken.check_early([path for _, path in pairs], read_label_map)
    return pairs
