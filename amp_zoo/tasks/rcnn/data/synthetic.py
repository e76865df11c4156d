"""Generate synthetic scenes: overlapping shapes, or jointed figures, drawn on real photos.

Points are complex numbers x + iy, so that one multiplication scales and rotates them.
"""

import cmath
import dataclasses
import math

import numpy as np
import torch
from PIL import Image, ImageDraw

from amp_zoo.data import photos, rng
from amp_zoo.data.augment import jitter_colours, random_crop
from amp_zoo.data.images import to_uint8
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head, Instance, Scene, Split

SIDE = 128
_PHOTO_SIDE = 320
_EPOCH = 1024  # nominal: a scene depends on its position in the run, so none repeats
_VALIDATION_SCENES = 64
_LEAST_VISIBLE = 0.6  # the fraction of an object that later ones must leave uncovered

_JOINTS = ["nose"] + [
    f"{side}_{joint}"
    for joint in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    for side in ("left", "right")
]
_LIMBS = [[1, 3], [3, 5], [2, 4], [4, 6], [7, 9], [9, 11], [8, 10], [10, 12]]
_TRUNK = [1, 2, 8, 7]
CLASSES = {
    "mask": Classes([1, 2, 3, 4], ["ellipse", "rectangle", "triangle", "star"]),
    "keypoint": Classes([1], ["figure"], _JOINTS, [*_LIMBS, [1, 2], [2, 8], [8, 7], [7, 1]]),
}


@dataclasses.dataclass(frozen=True)
class _Drawing:
    label: int
    shades: np.ndarray  # (H, W): 0 outside, else how light, up to 255
    joints: list[complex]  # x + iy


def synthetic_split(head: Head, validation_scenes: int | None) -> Split:
    validation = SyntheticScenes(head, "validation", validation_scenes or _VALIDATION_SCENES)
    return Split(CLASSES[head], SyntheticScenes(head, "train", _EPOCH), validation)


class SyntheticScenes:
    """Generates a random scene at each access."""

    def __init__(self, head: Head, split: photos.Split, count: int) -> None:
        self.draw, self.max_objects = (_draw_shape, 4) if head == "mask" else (_draw_figure, 2)
        self.photos, self.count = photos.sample_photos(split, _PHOTO_SIDE), count

    def __len__(self) -> int:
        return self.count

    def aspect_ratios(self) -> list[float]:
        return [1.0] * self.count

    def boxes(self) -> None:
        return None  # the default sizes were chosen for these scenes

    def __getitem__(self, index: int) -> Scene:
        image = random_crop(rng.choice(self.photos), (SIDE, SIDE), (0.6, 1.5))
        image = jitter_colours(image, 0.3)
        owners = np.zeros((SIDE, SIDE), np.uint8)  # the number of the topmost object, from 1
        drawings: list[_Drawing] = []
        for _ in range(rng.integer(self.max_objects // 2, self.max_objects)):
            drawing = self.draw()
            covered = np.where(drawing.shades > 0, len(drawings) + 1, owners)
            if all(
                (covered == number).sum() >= _LEAST_VISIBLE * np.count_nonzero(below.shades)
                for number, below in enumerate(drawings, 1)
            ):
                owners = covered
                drawings.append(drawing)
                shades = torch.from_numpy(drawing.shades) / 255
                paint = 0.85 * torch.rand(3, 1, 1) * shades + 0.15 * image
                image = torch.where(shades > 0, paint, image)
        instances = [
            Instance.from_mask(x.label, owners == number, _keypoints(x.joints, owners == number))
            for number, x in enumerate(drawings, 1)
        ]
        return Scene(to_uint8(image), instances)


def _keypoints(joints: list[complex], visible: np.ndarray) -> list[float]:
    """Return COCO's x, y and visibility of each joint: 0 outside, 1 hidden, 2 visible."""
    values: list[float] = []
    for joint in joints:
        x, y = round(joint.real), round(joint.imag)
        is_inside = 0 <= x < SIDE and 0 <= y < SIDE
        # Pillow counts from pixel centres, and annotations from corners.
        values += (
            [joint.real + 0.5, joint.imag + 0.5, 1 + int(visible[y, x])] if is_inside else [0] * 3
        )
    return values


def _xy(*points: complex) -> list[tuple[float, float]]:
    return [(point.real, point.imag) for point in points]


def _draw_shape() -> _Drawing:
    label = rng.integer(1, 4)
    radii = {1: [1.0] * 32, 2: [1.1] * 4, 3: [1.2] * 3, 4: [1.2, 0.6] * 5}[label]
    corners = [cmath.rect(r, math.tau * (i + 0.5) / len(radii)) for i, r in enumerate(radii)]
    squash = rng.uniform(0.65, 1)
    pose = cmath.rect(rng.uniform(14, 30), rng.uniform(0, math.tau))  # a scale and a rotation
    centre = SIDE * complex(rng.uniform(0.15, 0.85), rng.uniform(0.15, 0.85))
    outline = [centre + pose * complex(x.real, squash * x.imag) for x in corners]
    canvas = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(canvas).polygon(_xy(*outline), fill=255, outline=128)
    return _Drawing(label, np.array(canvas), [])


def _draw_figure() -> _Drawing:
    """Draw a figure that faces the viewer, so its left is on the image's right, flipped or not."""
    height = rng.uniform(65, 105)
    sides = [_half_body(), [-joint.conjugate() for joint in _half_body()]]
    upright = [-0.4j, *(joint for pair in zip(*sides, strict=True) for joint in pair)]
    centre = SIDE * complex(rng.uniform(0.2, 0.8), rng.uniform(0.4, 0.6))
    pose = cmath.rect(height, rng.uniform(-0.3, 0.3))
    joints = [centre + pose * joint for joint in upright]

    canvas = Image.new("L", (SIDE, SIDE))
    pen, thickness = ImageDraw.Draw(canvas), 0.08 * height

    def dot(point: complex, radius: float, shade: int) -> None:
        pen.ellipse(_xy(point - radius * (1 + 1j), point + radius * (1 + 1j)), fill=shade)

    pen.polygon(_xy(*(joints[index] for index in _TRUNK)), fill=200)
    for start, end in _LIMBS:
        pen.line(_xy(joints[start], joints[end]), fill=255, width=round(thickness))
    for joint in joints[1:]:
        dot(joint, thickness / 2, 150)
    dot(joints[0], 0.11 * height, 255)
    dot(joints[0], 0.025 * height, 40)
    return _Drawing(1, np.array(canvas), joints)


def _half_body() -> list[complex]:
    """Return the left shoulder, elbow, wrist, hip, knee and ankle of a figure of height 1."""
    joints = []
    for root, length, low, high in ((0.12 - 0.27j, 0.18, 0.3, 2.0), (0.08 + 0.05j, 0.22, 0.0, 0.7)):
        outward = rng.uniform(low, high)  # radians away from hanging down
        middle = root + 1j * cmath.rect(length, -outward)
        joints += [
            root,
            middle,
            middle + 1j * cmath.rect(length, rng.uniform(-0.6, 0.6) - outward),
        ]
    return joints
