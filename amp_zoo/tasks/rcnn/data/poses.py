"""Turn, zoom, blur and relight a scene whose objects are keypoints alone.

A project has a few hundred frames. Without this, a model learns them by heart, and in a new video
takes the tail for the snout.
"""

import cmath
import dataclasses
import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from amp_zoo.data import rng
from amp_zoo.data.images import to_float, to_uint8
from amp_zoo.tasks.rcnn.config import PoseAugmentConfig
from amp_zoo.tasks.rcnn.data.keypoint_boxes import boxes_around
from amp_zoo.tasks.rcnn.data.scenes import Scene


def augment_poses(scene: Scene, config: PoseAugmentConfig) -> Scene:
    """Return a random view of the scene. It turns about one object, which so stays in the image."""
    left, top, width, height = rng.choice(scene.instances).box
    centre = complex(left + width / 2, top + height / 2)
    degrees, zoom = rng.uniform(-config.rotation, config.rotation), rng.log_uniform(*config.zoom)
    image = to_float(scene.image)
    image = transforms.affine(
        *(image, degrees, [0, 0], zoom, [0, 0], InterpolationMode.BILINEAR),
        fill=image.mean((1, 2)).tolist(),
        center=[centre.real, centre.imag],
    )
    image = _relit(_blurred(image, config.blur), config.brightness)

    size = image.shape[1], image.shape[2]
    keypoints = np.array([x.keypoints for x in scene.instances], float).reshape(
        len(scene.instances), -1, 3
    )
    points = keypoints[..., 0] + 1j * keypoints[..., 1]
    points = centre + (points - centre) * cmath.rect(zoom, math.radians(degrees))
    keypoints[..., 0], keypoints[..., 1] = points.real, points.imag
    is_inside = ((keypoints[..., :2] >= 0) & (keypoints[..., :2] <= size[::-1])).all(axis=2)
    keypoints[~is_inside | (keypoints[..., 2] == 0)] = 0
    kept = np.flatnonzero(keypoints[..., 2].any(axis=1)).tolist()
    if not kept:
        return scene
    boxes = boxes_around(keypoints[kept], [size] * len(kept)).tolist()
    instances = [
        dataclasses.replace(
            scene.instances[n], box=tuple(box), keypoints=keypoints[n].ravel().tolist()
        )
        for n, box in zip(kept, boxes, strict=True)
    ]
    return Scene(image if scene.image.is_floating_point() else to_uint8(image), instances)


def _blurred(image: Tensor, largest_sigma: float) -> Tensor:
    """Blur half of the images. Labelled frames tend to be sharper than a running animal."""
    if not largest_sigma or rng.bernoulli(0.5):
        return image
    for axis in (0, 1):  # each by its own amount, as motion does
        sigma = rng.uniform(0.01, 1) * largest_sigma
        kernel = [1, 1]
        kernel[axis] += 2 * min(math.ceil(2 * sigma), image.shape[2 - axis] - 1)
        image = transforms.gaussian_blur(image, kernel, [sigma, sigma])
    return image


def _relit(image: Tensor, strength: float) -> Tensor:
    gain, offset = 1 + rng.uniform(-strength, strength), rng.uniform(-strength, strength) / 4
    return (gain * image + offset).clamp(0, 1)
