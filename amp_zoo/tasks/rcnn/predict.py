"""Detect objects in a user's images: in memory, or as files for `mode=predict`."""

import contextlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.files import output_names
from amp_zoo.data.images import to_uint8, write_output, write_png
from amp_zoo.data.reader import ImageReader, list_images
from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.task_types import Infer
from amp_zoo.networks.any_size import (
    as_new_symbol,
    fit_long_side,
    is_symbolic,
    resize_antialiased,
    scale_side,
    smaller,
)
from amp_zoo.tasks.rcnn import traceable
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.coco_layout import find_listed
from amp_zoo.tasks.rcnn.data.datasets import network_image
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head
from amp_zoo.tasks.rcnn.results import to_detections, to_results
from amp_zoo.tasks.rcnn.sizes import Sizes
from amp_zoo.tasks.rcnn.visualise import confident, overlay

log = logging.getLogger(__name__)

Results = list[dict[str, Any]]


def predict_detections(
    image: Tensor, infer: Infer, model: Any, config: RcnnConfig, sizes: Sizes
) -> dict[str, Tensor]:
    """Return torchvision's dict of detections, in the pixels of the image (3, H, W)."""
    output, network_size = _run_model(image, infer, model, sizes, "the image")
    return to_detections(output, network_size, image.shape[1:], config.mask_pasting)


def trace_detections(
    image: Tensor, model: Any, config: RcnnConfig, sizes: Sizes
) -> dict[str, Tensor]:
    """Return what `predict_detections` does for a float image, in a way that can be exported."""
    pixels = _network_image(image, sizes)
    output = traceable.detect(model, pixels)
    kept = output.pop("is_kept").nonzero()[:, 0]
    detections = to_detections(output, pixels.shape[1:], image.shape[1:], config.mask_pasting)
    return {name: values[kept] for name, values in detections.items()}


def _run_model(
    image: Tensor, infer: Infer, model: Any, sizes: Sizes, name: object
) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """Return the model's output for an image, and the size at which the model saw it."""
    pixels = _network_image(image, sizes)
    # torchvision's filters drop whatever is NaN, so an overflow would look like an empty image.
    unfiltered: list[Tensor] = []
    with (
        model.rpn.head.register_forward_hook(lambda _, __, x: unfiltered.extend([*x[0], *x[1]])),
        model.roi_heads.box_predictor.register_forward_hook(lambda _, __, x: unfiltered.extend(x)),
    ):
        (output,) = infer({"pixels": [pixels]})
    for values in (*unfiltered, *output.values()):
        require_finite(values, name)
    return output, pixels.shape[1:]


def _network_image(image: Tensor, sizes: Sizes) -> Tensor:
    """Return `network_image`, also for a size that is being exported."""
    size = image.shape[1:]
    if not is_symbolic(size):
        return network_image(image, sizes.test_short_side, sizes.max_side)
    by_short_side = [scale_side(x, sizes.test_short_side, smaller(*size)) for x in size]
    scaled = map(smaller, by_short_side, fit_long_side(size, sizes.max_side))
    return resize_antialiased(image[None], [as_new_symbol(side) for side in scaled])[0]


def predict_files(
    source: Path,
    folder: Path,
    infer: Infer,
    model: Any,
    config: RcnnConfig,
    sizes: Sizes,
    head: Head,
    classes: Classes,
    broken: BrokenFiles,
) -> int:
    """Write an overlay for each image, and COCO's `results.json`. Return the number of images.

    An image that one of the run's annotation files lists gets that file's ids and orientation.
    """
    reader = ImageReader(broken, config.data.white_level)
    names = output_names(list_images(source, "input"), source)
    listed = find_listed(config.data, head, classes, list(names), reader)
    image_ids = _ids_from_names(names)
    image_ids |= {file: images.coco.image_id(number) for file, (images, number) in listed.items()}
    if len(set(image_ids.values())) < len(names):
        log.warning("Some images share an image_id. Tell their results apart by file_name.")

    def read(file: Path) -> Tensor:
        if file not in listed:
            return reader.read(file)
        images, number = listed[file]
        return images.read(number)

    with _results_file(folder) as results_by_image:
        for file, name, image in reader.each_named(source, read):
            output, network_size = _run_model(image, infer, model, sizes, file)
            results = to_results(output, network_size, image.shape[1:], config.mask_pasting)
            category_ids = dict(enumerate(classes.ids, 1))
            if file in listed:
                category_ids |= listed[file][0].coco.category_ids
            origin = {"image_id": image_ids[file], "file_name": f"{name.as_posix()}{file.suffix}"}
            results_by_image.append(
                [origin | x | {"category_id": category_ids[x["category_id"]]} for x in results]
            )
            shown = confident(results, config.overlay_score)
            write_png(folder / f"{name}.png", overlay(to_uint8(image), shown, classes))
    return len(results_by_image)


@contextlib.contextmanager
def _results_file(folder: Path) -> Iterator[list[Results]]:
    """Yield a list for each image's results, and write them however the block ends."""
    results_by_image: list[Results] = []
    path = folder / "results.json"

    def write(path: Path) -> None:
        results = list(itertools.chain(*results_by_image))
        write_output(path, json.dumps(results, allow_nan=False).encode())

    try:
        yield results_by_image
    except BaseException:
        if results_by_image:
            path = path.with_stem("results-partial") if path.exists() else path  # spare a whole one
            write(path)
            log.warning("%s has only the first %d images.", path, len(results_by_image))
        raise
    write(path)


def _ids_from_names(names: Mapping[Path, Path]) -> dict[Path, int | str]:
    """Return each file's `image_id`: its name, as a number if all are numbers, as in COCO."""
    numbers = {file: int(str(name)) for file, name in names.items() if str(name).isdecimal()}
    if len(set(numbers.values())) == len(names):
        return dict(numbers)
    return {file: name.as_posix() for file, name in names.items()}
