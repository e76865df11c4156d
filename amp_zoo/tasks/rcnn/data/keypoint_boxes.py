"""Give a box to each object that was labelled with keypoints alone."""

from collections.abc import Sequence

import numpy as np

_MARGIN = 0.15  # of the points' longer extent, as an animal's outline lies beyond its joints
_LONE_POINT_EXTENT = 0.25  # of the image's short side, if no object has two points


def boxes_around(keypoints: np.ndarray, image_sizes: Sequence[Sequence[int]]) -> np.ndarray:
    """Return x, y, width and height (N, 4) for keypoints (N, K, 3), in images of (height, width).

    Each object needs a labelled point. A box stays inside its image.
    """
    points = np.where(keypoints[..., 2:] > 0, keypoints[..., :2], np.nan)
    low, high = np.nanmin(points, axis=1), np.nanmax(points, axis=1)
    limits = np.array(image_sizes)[:, ::-1]
    extents = (high - low).max(axis=1)
    # The few points of a half-hidden object say little of its size.
    if extents.any():
        extents = np.maximum(extents, np.median(extents[extents > 0]) / 2)
    else:
        extents = _LONE_POINT_EXTENT * limits.min(axis=1)
    margins = np.maximum(_MARGIN * extents, 2)[:, None]
    low, high = (low - margins).clip(0, limits), (high + margins).clip(0, limits)
    return np.concatenate([low, high - low], axis=1)
