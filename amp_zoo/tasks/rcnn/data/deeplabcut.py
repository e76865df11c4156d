"""Read a DeepLabCut project's labels, as if they were a COCO file with one class."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from amp_zoo.data.decoding import read_header
from amp_zoo.data.files import find_files
from amp_zoo.data.names import FileFinder, composed
from amp_zoo.errors import UserError, first_few, first_line
from amp_zoo.tasks.rcnn.data.coco_file import CocoFile, coco_from
from amp_zoo.tasks.rcnn.data.deeplabcut_table import Animals, Points, read_table

log = logging.getLogger(__name__)

_CLASS = "animal"
_UNIQUE = "single"  # the individual that holds the `uniquebodyparts`, such as an arena's corners
_MOST_OUTSIDE = 0.1  # of a table's points. Slips of the hand are rarer, and resized frames are not.
_UNKNOWN_SIZE = (8192, 8192)  # of a missing or broken image, which is reported with the split


def read_project(root: Path, key: str) -> CocoFile:
    """Read all tables of the project at `root`, the value of the config key `key`."""
    settings = _read_settings(root / "config.yaml")
    parts, images = _read_tables(root, key, str(settings.get("scorer")))
    images = _without_unique_parts(images)
    if unlabelled := [name for name, (_, animals) in images.items() if not animals]:
        # DeepLabCut lists each extracted frame, so these may well show an animal.
        log.info("Left out %d frames with no point: %s.", len(unlabelled), first_few(unlabelled, 2))
    images = {name: image for name, image in images.items() if image[1]}
    labelled = {part for _, animals in images.values() for x in animals.values() for part in x}
    parts = [part for part in parts if part in labelled]
    if not parts:
        raise UserError(f"{key}: the tables in {root} have no labelled point.")
    category = {"id": 1, "name": _CLASS, "keypoints": parts, "skeleton": _bones(settings, parts)}
    content = {
        "categories": [category],
        "images": [
            {"id": name, "file_name": name, "height": size[0], "width": size[1]}
            for name, (size, _) in images.items()
        ],
        "annotations": [
            {"image_id": name, "category_id": 1, "keypoints": _triples(points, parts)}
            for name, (_, animals) in images.items()
            for points in animals.values()
        ],
    }
    return coco_from(content, root, "keypoint")


Images = dict[str, tuple[tuple[int, int], Animals]]  # size and points, by path below the root


def _read_tables(root: Path, key: str, scorer: str) -> tuple[list[str], Images]:
    """Return all body parts and images. If several people labelled an image, `scorer` counts."""
    tables = _find_tables(root, key)
    tables.sort(key=lambda table: table.stem != f"CollectedData_{scorer}")
    finder, parts, repeated = FileFinder(root), [], 0
    images: Images = {}
    for table in tables:
        its_parts, listed = read_table(table)
        parts += its_parts
        for name, image in _locate(listed, table, finder).items():
            if name in images and images[name][1]:
                repeated += bool(image[1])
            else:
                images[name] = image
    if repeated:
        log.info(
            "%d frames are labelled in several tables. The scorer in config.yaml counts, or else "
            "the first by name.",
            repeated,
        )
    return list(dict.fromkeys(parts)), dict(sorted(images.items()))


def _find_tables(root: Path, key: str) -> list[Path]:
    # Not the whole project: training-datasets/ holds merged copies of the tables.
    folder = root / "labeled-data" if (root / "labeled-data").is_dir() else root
    files = [
        file
        for file in find_files(folder, {".csv", ".h5"})
        if file.name.startswith("CollectedData_") and folder in (file.parent, file.parent.parent)
        if not file.parent.name.endswith("_labeled")  # frames with the labels drawn on them
    ]
    tables = [file for file in files if file.suffix.lower() == ".csv"]
    stems = {table.with_suffix("") for table in tables}
    if binary := [file for file in files if file.with_suffix("") not in stems]:
        raise UserError(
            f"{binary[0]} has no .csv beside it, and reading an .h5 could run code. Save the "
            "labels again in DeepLabCut, or there run pandas.read_hdf(H5).to_csv(CSV)."
        )
    if not tables:
        raise UserError(f"{key}: {root} holds no labeled-data/*/CollectedData_*.csv.")
    return tables


def _locate(listed: dict[str, Animals], table: Path, finder: FileFinder) -> Images:
    """Find a table's images, and leave out the points that lie outside them."""
    root, here = finder.root, table.parent.relative_to(finder.root).parts
    is_of_one_folder = len({name.rpartition("/")[0] for name in listed}) == 1
    images: Images = {}
    outside: list[str] = []
    for stated, animals in listed.items():
        *folders, file = stated.split("/")
        sibling = [*here[:-1], *folders[-1:]]
        # The folder may have been renamed since, or the path be that of another machine.
        is_here = not folders or (is_of_one_folder and not root.joinpath(*sibling).is_dir())
        path = [*(here if is_here else sibling), file]
        name = finder.find(path) or "/".join(path)
        try:
            height, width = read_header(root / name).upright_size
        except UserError:
            height, width = _UNKNOWN_SIZE
        inside: Animals = {}
        for individual, points in animals.items():
            for part, (x, y) in points.items():
                if -1 < x <= width and -1 < y <= height:  # a pixel's centre is a whole number here
                    inside.setdefault(individual, {})[part] = max(x, 0), max(y, 0)
                else:
                    outside.append(f"{part} at ({x:g}, {y:g}) in {file}, which is {width}×{height}")
        images[name] = (height, width), inside
    count = sum(len(points) for animals in listed.values() for points in animals.values())
    if len(outside) > max(1, _MOST_OUTSIDE * count):
        raise UserError(
            f"{table}: {len(outside)} of its {count} points lie outside their image, such as "
            f"{outside[0]}. Were the frames resized, or the decimal points lost?"
        )
    if outside:
        log.warning("%s: left out %d points, such as %s.", table, len(outside), outside[0])
    return images


def _without_unique_parts(images: Images) -> Images:
    """Leave out the points that belong to no animal, unless the project has no others."""
    unique = {part: None for _, animals in images.values() for part in animals.get(_UNIQUE, ())}
    if not unique or all(set(animals) <= {_UNIQUE} for _, animals in images.values()):
        return images
    log.warning(
        "Unique body parts belong to no animal, and are left out: %s.", first_few([*unique])
    )
    return {
        name: (size, {who: points for who, points in animals.items() if who != _UNIQUE})
        for name, (size, animals) in images.items()
    }


def _triples(points: Points, parts: Sequence[str]) -> list[float]:
    return [x for part in parts for x in ((*points[part], 2) if part in points else (0, 0, 0))]


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the project's `config.yaml`, if it has one, with every value as text."""
    if not path.is_file():
        return {}
    try:
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)  # it builds no object from a tag
    except (OSError, yaml.YAMLError) as error:
        log.warning("Going on without the skeleton and scorer in %s: %s.", path, first_line(error))
        return {}
    return settings if isinstance(settings, dict) else {}


def _bones(settings: dict[str, Any], parts: Sequence[str]) -> list[list[int]]:
    """Return the skeleton as COCO has it: pairs of keypoints, counted from 1."""
    numbers = {composed(part): number for number, part in enumerate(parts, 1)}
    bones = [bone for bone in settings.get("skeleton") or () if isinstance(bone, list)]
    ends = [[numbers.get(composed(str(part)), 0) for part in bone] for bone in bones]
    return [bone for bone in ends if all(bone)]
