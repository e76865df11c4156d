"""Choose the reader that `data=` names, and give the task its classes and its split."""

import functools
import logging
from pathlib import Path

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError, require_path
from amp_zoo.tasks.rcnn.config import DataConfig
from amp_zoo.tasks.rcnn.data import coco_layout, penn_fudan, synthetic
from amp_zoo.tasks.rcnn.data.categories import annotated_classes
from amp_zoo.tasks.rcnn.data.coco_file import CocoFile, read_coco
from amp_zoo.tasks.rcnn.data.deeplabcut import read_project
from amp_zoo.tasks.rcnn.data.packed import release_freed_memory
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Split

log = logging.getLogger(__name__)


class DataSource:
    """Loads the data that a config names. It can give the classes before it loads any image.

    `trained_classes` are those of a trained model, which the data must then fit.
    """

    def __init__(self, config: DataConfig, head: Head, trained_classes: Classes | None) -> None:
        self._config, self._head, self._trained_classes = config, head, trained_classes
        self._lists_classes = config.name in ("coco", "deeplabcut")

    @functools.cached_property
    def _annotations(self) -> CocoFile:
        config = self._config
        root = require_path(config.root, "data.root")  # now, and not after a long read
        if config.name == "deeplabcut":
            return read_project(root, "data.root")
        return self._read_coco(config.annotations, "data.annotations")

    @functools.cached_property
    def _val_annotations(self) -> CocoFile | None:
        config = self._config
        if config.name == "deeplabcut" and config.val_root:
            return read_project(require_path(config.val_root, "data.val_root"), "data.val_root")
        if config.val_annotations:
            return self._read_coco(config.val_annotations, "data.val_annotations")
        return None

    def _read_coco(self, path: Path | None, key: str) -> CocoFile:
        return read_coco(require_path(path, key), self._head, self._config.crowds_as_objects)

    def listed_classes(self) -> Classes:
        """Return all classes that the data names, with or without annotations."""
        if self._lists_classes:
            return self._annotations.classes
        is_real = self._config.name == "penn_fudan"
        return penn_fudan.PEDESTRIANS if is_real else synthetic.CLASSES[self._head]

    def classes(self) -> Classes:
        """Return the classes that decide the sizes of the model's heads: the annotated ones."""
        if not self._lists_classes:
            return self.listed_classes()
        if self._trained_classes:
            return self._trained_classes
        listed, used = self._annotations.classes, self._annotations.used_labels()
        if self._val_annotations:
            used |= self._val_annotations.for_classes(listed).used_labels()
        return annotated_classes(listed, used)

    def match(self, trained: Classes) -> dict[int, int | str]:
        """Give the data a trained model's labels, by name. Return the data's id for each label."""
        if not self._lists_classes:
            self._require(trained)
            return dict(enumerate(trained.ids, 1))
        ids = self._annotations.for_classes(trained).category_ids
        self._trained_classes = trained
        return ids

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
        elif self._lists_classes:
            split = self._split_listed(reader, record)
        else:
            log.info(
                "Data: synthetic %s on real photos. Validation uses other photos.", config.name
            )
            return synthetic.synthetic_split(self._head, config.val_samples)
        release_freed_memory()
        log.info(
            "Data: %d images to train on, %d to score, %d classes.",
            *(len(split.train), len(split.validation), len(split.classes.ids)),
        )
        return split

    def _split_listed(self, reader: ImageReader, record: DataRecord) -> Split:
        config, classes = self._config, self.classes()
        validation = self._val_annotations
        if validation is None:
            everything = self._annotations.for_classes(classes)
            return coco_layout.split_by_seed(config, everything, reader, record)
        train = self._annotations.for_classes(classes) if record.needs_training_data else None
        return coco_layout.split_as_given(
            config, train, validation.for_classes(classes), reader, record
        )
