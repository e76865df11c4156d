"""Detect objects in image files, for `mode=predict`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import output_names
from amp_zoo.data.images import find_images, named_images, read_image, write_output, write_png
from amp_zoo.engine.task import Infer
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.datasets import network_image
from amp_zoo.tasks.rcnn.data.layouts import find_listed, read_as_labelled
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head
from amp_zoo.tasks.rcnn.results import to_results
from amp_zoo.tasks.rcnn.visualise import confident, overlay

log = logging.getLogger(__name__)


def predict_files(
    source: Path,
    folder: Path,
    infer: Infer,
    config: RcnnConfig,
    head: Head,
    classes: Classes,
    broken: BrokenFiles,
) -> int:
    """Write an overlay for each image, and COCO's `results.json`. Return the number of images.

    An image that one of the run's annotation files lists gets that file's ids and orientation.
    """
    names = output_names(find_images(source, "input", broken), source)
    listed = find_listed(config.data, head, classes, list(names))
    image_ids = _ids_from_names(names) | {file: entry.id for file, (entry, _) in listed.items()}
    if len(set(image_ids.values())) < len(names):
        log.warning("Some images share an image_id. Tell their results apart by file_name.")

    def read(file: Path) -> Tensor:
        return read_as_labelled(file, listed[file][0]) if file in listed else read_image(file)

    all_results, count = [], 0
    for file, name, image in named_images(source, broken, read):
        pixels = network_image(image, config.data.test_short_side, config.data.max_side)
        (output,) = infer({"pixels": [pixels]})
        results = to_results(output, pixels.shape[1:], image.shape[1:])
        shown = confident(results, config.overlay_score)
        write_png(folder / f"{name}.png", overlay(image, shown, classes))

        category_ids = dict(enumerate(classes.ids, 1))
        if file in listed:
            category_ids |= listed[file][1]
        origin = {"image_id": image_ids[file], "file_name": f"{name.as_posix()}{file.suffix}"}
        for result in results:
            all_results.append(
                origin | result | {"category_id": category_ids[result["category_id"]]}
            )
        count += 1
    write_output(folder / "results.json", json.dumps(all_results, allow_nan=False).encode())
    return count


def _ids_from_names(names: Mapping[Path, Path]) -> dict[Path, int | str]:
    """Return each file's `image_id`: its name, as a number if all are numbers, as in COCO."""
    numbers = {file: int(str(name)) for file, name in names.items() if str(name).isdecimal()}
    if len(set(numbers.values())) == len(names):
        return dict(numbers)
    return {file: name.as_posix() for file, name in names.items()}
