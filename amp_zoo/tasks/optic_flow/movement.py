"""Tell what moves from the background, and measure both for the table of `mode=predict`.

On a plain surface flow is a guess, and may drift by several pixels. So the camera's motion is
fitted where there is texture, and a region moves only if its look changes too.
"""

import dataclasses
import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from amp_zoo.data.images import shrink, to_float
from amp_zoo.tasks.optic_flow.geometry import lands_in_frame, resize_flow, warp
from amp_zoo.tasks.optic_flow.matching import local_mean

COLUMNS = (
    *("moving_fraction", "speed", "direction"),
    *("moving_fraction_without_camera", "speed_without_camera", "direction_without_camera"),
    *("camera_speed", "camera_direction"),
)

_MEASURED_SIDE = 320  # larger frames are shrunk first
_SLOWEST = 0.5  # pixels a frame. Less is at rest.
_FULL_TEXTURE = 0.02  # the change in brightness from pixel to pixel that earns a whole vote
_PLAIN_VOTE = 0.02  # of a pixel with no texture
_BACKGROUND_SPAN = 0.5  # of the frame's width or height. Texture within less is an object's.
_FITTED_EVERY = 4  # pixels
_FITTING_ROUNDS = 8
_SMALLEST_CHANGE = 0.02  # of brightness, and at least `_NOISE_FACTOR` times the median change
_NOISE_FACTOR = 4
_GAP = 0.04  # of the longer side. Gaps up to this wide in an object's outline are closed.


@dataclasses.dataclass(frozen=True)
class Movement:
    """What moves between two frames. The maps are small, but count in the frames' own pixels.

    Attributes:
        flow: (2, h, w).
        camera: (2, h, w), the background's flow: a shift, zoom, rotation and shear.
        is_object: (h, w), where something moves against the background.
    """

    flow: Tensor
    camera: Tensor
    is_object: Tensor

    def row(self) -> list[float | None]:
        """Return the values of `COLUMNS`."""
        seen = self.flow.where(self.is_object, self.camera)
        moving = seen[:, _lengths(seen) >= _SLOWEST]
        own = (self.flow - self.camera)[:, self.is_object]
        count = self.is_object.numel()
        return [
            *(round(moving.shape[1] / count, 5), *_speed_and_direction(moving)),
            *(round(own.shape[1] / count, 5), *_speed_and_direction(own)),
            *_speed_and_direction(self.camera.flatten(1)),
        ]


def find_movement(first: Tensor, second: Tensor, flow: Tensor) -> Movement:
    """Separate objects from the background, given frames (3, H, W) and a finite flow (2, H, W)."""
    first, second = (to_float(shrink(frame, _MEASURED_SIDE)) for frame in (first, second))
    size = first.shape[1:]
    scale = torch.tensor([flow.shape[2] / size[1], flow.shape[1] / size[0]]).view(2, 1, 1)
    flow = resize_flow(flow[None], size)[0] * scale
    votes = _votes(first)
    camera = _fit_camera(flow, votes) if _has_background(votes) else torch.zeros_like(flow)
    is_object = _lengths(flow - camera) >= _SLOWEST
    outline = is_object & _has_changed(first, second, camera / scale)
    return Movement(flow, camera, is_object & _filled(outline))


def _votes(image: Tensor) -> Tensor:
    """Return how far each pixel's flow can be trusted (h, w): fully, if it has texture."""
    grey = image.mean(0)[None, None]
    texture = local_mean((grey - local_mean(grey, 3)).abs(), 5)[0, 0]
    return (3 * texture / _FULL_TEXTURE).square().clamp(_PLAIN_VOTE, 1)


def _has_background(votes: Tensor) -> bool:
    """Return whether texture is spread widely enough to show how the camera moves."""
    places = (votes > _PLAIN_VOTE).nonzero() / torch.tensor(votes.shape)
    if not len(places):
        return False
    low, high = places.quantile(torch.tensor([0.01, 0.99]), dim=0)
    return bool((high - low).max() >= _BACKGROUND_SPAN)


def _fit_camera(flow: Tensor, votes: Tensor) -> Tensor:
    """Return the affine flow that most votes agree with, by reweighted least squares."""
    rows, columns = (torch.linspace(-1, 1, side) for side in votes.shape)
    basis = torch.stack([torch.ones_like(votes), *torch.meshgrid(rows, columns, indexing="ij")])
    places, vectors, weights = (
        x[:, ::_FITTED_EVERY, ::_FITTED_EVERY].flatten(1).T.double().numpy()
        for x in (basis, flow, votes[None])
    )

    def median(values: np.ndarray) -> np.ndarray:
        return np.quantile(values, 0.5, axis=0, weights=weights[:, 0], method="inverted_cdf")

    model = np.zeros((3, 2))
    model[0] = median(vectors)
    for _ in range(_FITTING_ROUNDS):
        errors = np.linalg.norm(vectors - places @ model, axis=1)
        tolerance = max(2 * float(median(errors)), _SLOWEST / 5)
        roots = np.sqrt(weights) / (1 + (errors[:, None] / tolerance) ** 2)  # Geman-McClure
        model = np.linalg.lstsq(roots * places, roots * vectors)[0]
    return torch.einsum("kc,khw->chw", torch.from_numpy(model).float(), basis)


def _has_changed(first: Tensor, second: Tensor, camera: Tensor) -> Tensor:
    """Return where the frames differ (h, w), once the camera's motion is undone."""
    difference = first - warp(second[None], camera[None])[0]
    difference = difference - difference.median()  # a change of exposure is no motion
    change = local_mean(difference.abs().mean(0)[None, None], 3)[0, 0]
    threshold = max(_SMALLEST_CHANGE, _NOISE_FACTOR * float(change.median()))
    return (change > threshold) & (lands_in_frame(camera[None])[0, 0] > 0)


def _filled(outline: Tensor) -> Tensor:
    """Add the insides of objects, which do not change if they are of one colour."""
    width = 2 * math.ceil(_GAP * max(outline.shape) / 2) + 1
    grown = ndimage.binary_fill_holes(ndimage.maximum_filter(outline.numpy(), width))
    return torch.from_numpy(ndimage.minimum_filter(grown, width))


def _lengths(vectors: Tensor) -> Tensor:
    return torch.hypot(vectors[0], vectors[1])


def _speed_and_direction(vectors: Tensor) -> tuple[float | None, float | None]:
    """Return the mean length of (2, N), and the angle of their mean: 0° is right, 90° down."""
    if not vectors.shape[1]:
        return None, None
    right, down = vectors.mean(1).tolist()
    degrees = round(math.degrees(math.atan2(down, right)), 1) % 360
    return round(float(_lengths(vectors).mean()), 3), round(degrees, 1)
