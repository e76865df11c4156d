"""The full-size recipes, as command lines that read synthetic files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from benchmarks.synthetic_files import Writer
from benchmarks.workloads import DEFAULT_SIZE, RANDOM_WEIGHTS, STAGE1

NO_CACHE = "data.cache_megabytes=0"


@dataclasses.dataclass(frozen=True)
class Recipe:
    task: str
    overrides: tuple[str, ...]
    write_files: Callable[[Writer], list[str]]
    timed_steps: int  # enough for several seconds on a fast GPU
    has_cache: bool = False  # workers keep decoded frames

    def prepare(self, folder: Path, small: bool = False) -> list[str]:
        """Write the data set into `folder`, and return the overrides that train on it.

        With `small`, the files are small, and the networks and shapes are the task's defaults.
        """
        files = self.write_files(Writer(folder, shrink=4 if small else 1))
        sizes = [*DEFAULT_SIZE[self.task], *_SMALL.get(self.task, ())] if small else self.overrides
        return [*sizes, *files, *RANDOM_WEIGHTS.get(self.task, ())]


_SMALL_RCNN = ("data.short_sides=[128]", "data.test_short_side=128")
_SMALL = {
    "mask_rcnn": _SMALL_RCNN,
    "keypoint_rcnn": _SMALL_RCNN,
    "domain_adaptation": ("data.size=[64,128]", "data.crop=[64,96]", "data.zoom=[1,1.2]"),
}

RECIPES = {
    "sintel": Recipe("optic_flow", ("experiment=sintel",), Writer.sintel, 320, has_cache=True),
    "kitti": Recipe("optic_flow", ("experiment=kitti",), Writer.kitti, 320, has_cache=True),
    "perceptual": Recipe(
        "perceptual",
        ("task=perceptual", "data.crop=[224,224]", "trainer.batch_size=16"),
        Writer.images,
        320,
        has_cache=True,
    ),
    "coco_mask": Recipe("mask_rcnn", ("experiment=coco_mask",), Writer.coco_instances, 32),
    "coco_keypoint": Recipe(
        "keypoint_rcnn", ("experiment=coco_keypoint",), Writer.coco_keypoints, 32
    ),
    "gta5_cityscapes": Recipe(
        "domain_adaptation",
        ("experiment=gta5_cityscapes", "task.model.restart_weights=null", STAGE1),
        Writer.gta5_cityscapes,
        32,
    ),
}
