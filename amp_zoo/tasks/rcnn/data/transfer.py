"""Finish a batch on the device: enlarge and flip images and masks, and make the images floats."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from amp_zoo.data.images import resize, to_float
from amp_zoo.tasks.rcnn.data.datasets import ScenePixels, resize_masks


def finish_batch(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Turn the workers' pixels into the keys that `datasets` lists. Finished keys pass through."""
    finished = dict(batch)
    if "scene_pixels" in batch:
        scenes = finished.pop("scene_pixels")
        finished["image"] = [_finish_image(scene) for scene in scenes]
        finished["target"] = [
            _with_masks(target, scene)
            for target, scene in zip(batch["target"], scenes, strict=True)
        ]
    if "pixels" in batch:
        finished["image"] = [to_float(pixels) for pixels in finished.pop("pixels")]
    return finished


def _finish_image(scene: ScenePixels) -> Tensor:
    pixels = resize(scene.pixels.permute(2, 0, 1), scene.size)
    return to_float(pixels.flip(-1) if scene.is_flipped else pixels)


def _with_masks(target: dict[str, Tensor], scene: ScenePixels) -> dict[str, Tensor]:
    """Return `target` with the scene's `masks` (n, h, w), if it has any."""
    if scene.mask_columns is None:
        return target
    masks = resize_masks(scene.mask_columns.mT, scene.size)
    return target | {"masks": masks.flip(-1) if scene.is_flipped else masks}
