"""The types that every layout is read into: a scene is an image with its annotated objects."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor

Head = Literal["mask", "keypoint"]
Rle = dict[str, Any]  # COCO's compressed run lengths: `size` and `counts`


@dataclasses.dataclass(frozen=True)
class Classes:
    """A data set's categories. Label n is the user's `ids[n − 1]`, and label 0 the background."""

    ids: list[int | str]
    names: list[str]
    keypoints: list[str] = dataclasses.field(default_factory=list)
    skeleton: list[list[int]] = dataclasses.field(default_factory=list)  # pairs, counted from 0

    def distinct_names(self) -> list[str]:
        """Return the names, each with its id if another class has the same."""
        pairs = zip(self.names, self.ids, strict=True)
        return [f"{name}_{id_}" if self.names.count(name) > 1 else name for name, id_ in pairs]


@dataclasses.dataclass(frozen=True, slots=True)
class Instance:
    """One annotated object, in the pixels of the image's file, where pixel (0, 0) spans 0 to 1."""

    label: int
    box: tuple[float, float, float, float]  # x, y, width, height
    area: float
    is_crowd: bool = False
    outline: list[list[float]] | Rle | None = None  # polygons or run lengths
    keypoints: Sequence[float] = ()  # x, y and visibility of each

    @classmethod
    def from_mask(cls, label: int, mask: np.ndarray, keypoints: Sequence[float] = ()) -> Self:
        rle = encode_mask(mask)
        box = tuple(coco_mask.toBbox(rle).tolist())
        return cls(label, box, float(coco_mask.area(rle)), outline=rle, keypoints=keypoints)

    @property
    def labelled_keypoints(self) -> int:
        return sum(visibility > 0 for visibility in self.keypoints[2::3])

    def rle(self, size: tuple[int, ...]) -> Rle:
        """Return the object's mask as run lengths, for an image of `size`."""
        if isinstance(self.outline, dict):
            return self.outline
        return coco_mask.merge(coco_mask.frPyObjects(self.outline, *size))


@dataclasses.dataclass(frozen=True)
class Scene:
    image: Tensor  # (3, H, W): uint8, or float from a file of more than 8 bits
    instances: Sequence[Instance]


@dataclasses.dataclass(frozen=True)
class Boxes:
    """The sizes of a data set's objects, crowds aside, to which the model's sizes are fitted."""

    sizes: np.ndarray  # (N, 2): each box's width and height
    image_sizes: np.ndarray  # (N, 2): the height and width of its image
    most_in_an_image: int


class Scenes(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Scene: ...

    def aspect_ratios(self) -> list[float]:
        """Return each image's width over its height, without decoding any."""

    def boxes(self) -> Boxes | None:
        """Measure the objects. None leaves the model's sizes at their defaults."""


@dataclasses.dataclass(frozen=True)
class Split:
    classes: Classes
    train: Scenes
    validation: Scenes


def encode_mask(mask: np.ndarray) -> Rle:
    """Encode a binary mask (H, W) as COCO's run lengths, ready for JSON."""
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": list(map(int, rle["size"])), "counts": rle["counts"].decode("ascii")}


def decode_mask(rle: Rle) -> Tensor:
    """Return uint8 (H, W) of zeros and ones. In memory it lies column by column, as `rle` does."""
    with warnings.catch_warnings():
        # pycocotools 2.0.11 converts its array in a way that NumPy 2 remarks on at every call.
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        return torch.from_numpy(coco_mask.decode(rle))
