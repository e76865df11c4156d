"""Find the images that COCO files list, and split them for training and validation."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from torch import Tensor

from amp_zoo.data.broken_files import checked_at_the_start
from amp_zoo.data.names import FileFinder, composed, folded
from amp_zoo.data.orientation import LabelledImageReader
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import Sample, Splitter, evenly_spaced, seeded_choice, seeded_rule
from amp_zoo.errors import UserError, first_few, require_path
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data.coco_file import CocoFile, read_coco
from amp_zoo.tasks.rcnn.data.packed import Texts
from amp_zoo.tasks.rcnn.data.scenes import Boxes, Classes, Head, Scene, Split

log = logging.getLogger(__name__)

_MANY_CROWDS = 0.05  # of the annotations; COCO itself has 0.012
_CROWDS_HINT = "Some tools mark brush masks so. To train on them, set data.crowds_as_objects=true."


class CocoImages:
    """The images of one COCO file, found below a root, and read as they were labelled."""

    def __init__(self, coco: CocoFile, root: Path, reader: ImageReader, config: DataConfig) -> None:
        self.coco, self.root, self.reader = coco, root, reader
        finder = FileFinder(root)
        # Each one's path below the root, or "" if it is missing.
        self.names = Texts(_find(coco.file_names[x], finder) or "" for x in range(len(coco)))
        self._labelled = LabelledImageReader(reader, self, config.ignore_exif)

    def __iter__(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        return ((self.path(image), self.coco.size(image)) for image in self.found())

    def found(self) -> list[int]:
        return [image for image in range(len(self.names)) if self.names[image]]

    def missing(self) -> list[int]:
        return [image for image in range(len(self.names)) if not self.names[image]]

    def path(self, image: int) -> Path:
        return self.root / self.names[image]

    def read(self, image: int) -> Tensor:
        return self._labelled.read(self.path(image), self.coco.size(image))

    def samples(self, images: Iterable[int]) -> list[Sample]:
        """Return the images as a run remembers them. Their labels' fingerprint is a checksum."""
        rows = self.coco.annotations
        checksums = (1 + rows["box"] @ [1, 2, 3, 5]).round() * (
            rows["label"] + rows["is_crowd"] / 2
        )
        totals = self.coco.sum_by_image(checksums).tolist()
        samples = []
        for image in images:
            name = self.names[image] or self.coco.file_names[image]
            file = f"{self.root}/{name}" if self.names[image] else ""
            samples.append(Sample(name, file, str(totals[image])))
        return samples

    def require(self, missing: Iterable[int], key: str) -> None:
        """Refuse, or count as left out, these missing images. Refuse two names for one file."""
        names = [self.coco.file_names[image] for image in missing]
        self.reader.broken.leave_out_missing(names, len(self.coco), self.lacks(key))
        listed_as: dict[str, str] = {}
        for image in self.found():
            name = self.coco.file_names[image]
            first = listed_as.setdefault(self.names[image], name)
            if first != name and _parts(composed(first)) != _parts(composed(name)):
                raise UserError(
                    f"{key}: {first} and {name} would both be read from {self.path(image)}."
                )

    def lacks(self, key: str) -> str:
        return f"{key}: {self.root} lacks"

    def scenes(self, images: list[int]) -> "CocoScenes":
        """Return these images as scenes, with their headers checked."""
        self._labelled.check(
            [(self.path(x), self.coco.size(x)) for x in checked_at_the_start(images)]
        )
        return CocoScenes(self, np.array(images, np.int64))


@dataclasses.dataclass(frozen=True)
class CocoScenes:
    images: CocoImages
    numbers: np.ndarray  # of the scenes' images in the file

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Scene:
        image = int(self.numbers[index])
        return Scene(self.images.read(image), self.images.coco.instances(image))

    def path(self, index: int) -> Path:
        return self.images.path(int(self.numbers[index]))

    def aspect_ratios(self) -> list[float]:
        heights, widths = self.images.coco.sizes[self.numbers].T
        return (widths / heights).tolist()

    def boxes(self) -> Boxes | None:
        coco = self.images.coco
        rows = coco.annotations[np.isin(coco.annotations["image"], self.numbers)]
        rows = rows[~rows["is_crowd"]]
        if not len(rows):
            return None
        most = int(np.bincount(rows["image"]).max())
        return Boxes(rows["box"][:, 2:], coco.sizes[rows["image"]], most)


def split_by_seed(
    config: DataConfig, coco: CocoFile, reader: ImageReader, record: DataRecord
) -> Split:
    """Hold a seeded fraction of one file's images out."""
    images = CocoImages(coco, require_path(config.root, "data.root"), reader, config)
    splitter = Splitter(record, images.root, seeded_rule(config.val_share, config.split_seed))
    listed, missing = images.found(), images.missing()
    if record.is_unlisted:  # that run split the images that it found, by their position
        left_out, problem = set(record.left_out), images.lacks("data.root")
        missing = [x for x in missing if f"{problem} {coco.file_names[x]}." not in left_out]
        listed = sorted(listed + missing)
    if record.needs_training_data or not listed:
        images.require(images.missing(), "data.root")
    elif not record.is_unlisted:
        unneeded = set(map(folded, splitter.unneeded()))
        images.require(
            (x for x in missing if unneeded.isdisjoint(_folded_paths(coco.file_names[x]))),
            "data.root",
        )
    sides = splitter.hold_out(
        images.samples(listed), lambda n: seeded_choice(n, config.val_share, config.split_seed)
    )
    train, validation = ([listed[index] for index in side] for side in sides)
    if record.is_unlisted and not record.needs_training_data:
        images.require(sorted(set(validation) & set(missing)), "data.root")
    train, validation = ([x for x in side if images.names[x]] for side in (train, validation))
    if not validation:
        raise UserError(f"{images.lacks('data.root')} all images that are held out.")
    return Split(
        coco.classes,
        _training_scenes(images, train, config)
        if record.needs_training_data
        else images.scenes([]),
        images.scenes(evenly_spaced(validation, config.val_samples)),
    )


def split_as_given(
    config: DataConfig,
    train: CocoFile | None,
    validation: CocoFile,
    reader: ImageReader,
    record: DataRecord,
) -> Split:
    """Score on one file, and train on another. To evaluate, there is no `train`."""
    key = "data.val_root" if config.val_root else "data.root"
    scored = CocoImages(
        validation, require_path(config.val_root or config.root, key), reader, config
    )
    trained = None
    if train:
        trained = CocoImages(train, require_path(config.root, "data.root"), reader, config)
        trained.require(trained.missing(), "data.root")
    scored.require(scored.missing(), key)
    if trained and not config.val_root and config.val_annotations != config.annotations:
        _refuse_a_forgotten_val_root(trained, scored)
    found = trained.found() if trained else [], scored.found()
    sides = Splitter(record, config.root, f"data.val_annotations={validation.path}").given(
        trained.samples(found[0]) if trained else [], scored.samples(found[1])
    )
    first, second = ([x[index] for index in side] for x, side in zip(found, sides, strict=True))
    return Split(
        validation.classes,
        _training_scenes(trained, first, config) if trained else scored.scenes([]),
        scored.scenes(evenly_spaced(second, config.val_samples)),
    )


def _refuse_a_forgotten_val_root(trained: CocoImages, scored: CocoImages) -> None:
    """Splits that each number their images from 0 would be scored on the wrong ones."""
    names = sorted({scored.names[image] for image in scored.found()})
    if {trained.names[image] for image in trained.found()}.issuperset(names):
        raise UserError(
            f"data.val_annotations leads to training images alone: {first_few(names, 2)}. "
            "Set data.val_root to the folder of the validation images."
        )


def _training_scenes(images: CocoImages, train: list[int], config: DataConfig) -> CocoScenes:
    coco, rows = images.coco, images.coco.annotations
    if not coco.sum_by_image(~rows["is_crowd"])[train].any():
        hint = f" {_CROWDS_HINT}" if rows["is_crowd"].any() else ""
        raise UserError(f"{coco.path} has nothing to train on: no object but crowds.{hint}")
    is_object = ~rows["is_crowd"] & (rows["box"][:, 2:].min(axis=1) > 1)
    labelled_keypoints = (coco.keypoints[:, 2::3] > 0).sum(axis=1)
    is_worth = coco.sum_by_image(labelled_keypoints * is_object) >= config.min_keypoints
    if config.skip_empty:
        is_worth &= coco.sum_by_image(is_object) > 0
    usable = [image for image in train if is_worth[image]]
    if len(usable) < len(train):
        log.info(
            "Left %d images out of training, by data.skip_empty and data.min_keypoints.",
            len(train) - len(usable),
        )
    if crowds := int(coco.sum_by_image(rows["is_crowd"])[usable].sum()):
        level = logging.WARNING if rows["is_crowd"].mean() > _MANY_CROWDS else logging.INFO
        log.log(level, "%d annotations with iscrowd=1 are not trained on. %s", crowds, _CROWDS_HINT)
    return images.scenes(usable)


def find_listed(
    config: DataConfig, head: Head, classes: Classes, files: list[Path], reader: ImageReader
) -> dict[Path, tuple[CocoImages, int]]:
    """Look `files` up in the config's annotation files, if those still exist.

    Returns the images of the file that lists each, and its number among them.
    """
    listed: dict[Path, tuple[CocoImages, int]] = {}
    for root, path in (
        (config.val_root or config.root, config.val_annotations),
        (config.root, config.annotations),
    ):
        wanted = {file for file in files if root and file.is_relative_to(root)} - set(listed)
        if root and path and path.exists() and wanted:
            coco = read_coco(path, head).for_classes(classes, needs_annotations=False)
            images = CocoImages(coco, root, reader, config)
            listed |= {
                images.path(x): (images, x) for x in images.found() if images.path(x) in wanted
            }
    return listed


def _find(file_name: str, finder: FileFinder) -> str | None:
    """Return the path of a listed file below the root, or None."""
    return next(filter(None, map(finder.find, _possible_paths(file_name))), None)


def _possible_paths(file_name: str) -> Iterator[list[str]]:
    """Yield the parts of each path below the root that a listed name could mean, the best first.

    Exports keep folders of the labeller's machine, so leading ones are dropped in turn.
    Label Studio writes a URL, in which the path may follow a "?d=", and a space is "%20".
    """
    for spelling in dict.fromkeys((file_name, unquote(file_name.rpartition("?d=")[2]))):
        parts = _parts(spelling.replace("\\", "/"))
        yield from (parts[start:] for start in range(len(parts)))


def _folded_paths(file_name: str) -> list[str]:
    return [folded("/".join(parts)) for parts in _possible_paths(file_name)]


def _parts(file_name: str) -> list[str]:
    return [part for part in file_name.split("/") if part not in ("", ".")]
