"""Generate synthetic streets: the source on a clear day, the target in fog at dusk."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from amp_zoo.data import rng
from amp_zoo.data.images import to_uint8
from amp_zoo.tasks.domain_adaptation.data.layouts import Domains

# For each class: its usual colour, and the height and width of its texture's grain in pixels.
_LOOKS = {
    "sky": ((0.55, 0.7, 0.95), (32, 48)),
    "road": ((0.4, 0.4, 0.42), (3, 24)),
    "building": ((0.7, 0.55, 0.45), (16, 3)),
    "tree": ((0.2, 0.5, 0.2), (2, 2)),
    "car": ((0.75, 0.2, 0.2), (12, 12)),
    "sign": ((0.9, 0.8, 0.2), (12, 12)),
}
CLASS_NAMES = list(_LOOKS)
_SKY, _ROAD, _BUILDING, _TREE, _CAR, _SIGN = range(len(_LOOKS))
_EPOCH = 64  # nominal: a scene depends on its position in the run, so none repeats


def synthetic_domains(size: tuple[int, int], validation_scenes: int | None) -> Domains:
    dusk = Streets(size, True, _EPOCH)
    return Domains(
        Streets(size, False, _EPOCH),
        Unlabelled(dusk),
        Streets(size, True, validation_scenes or _EPOCH),
    )


@dataclasses.dataclass(frozen=True)
class Streets:
    """Generates a random street and its label map at each access."""

    size: tuple[int, int]
    at_dusk: bool
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        labels = self.labels(index)
        surfaces = torch.stack([_surface(*look, self.size) for look in _LOOKS.values()])
        image = surfaces.gather(0, labels.long().expand(1, 3, -1, -1))[0]
        return to_uint8(_dusk(image) if self.at_dusk else image), labels

    def labels(self, index: int) -> Tensor:
        height, width = self.size
        canvas = Image.new("L", (width, height), _SKY)
        pen, horizon = ImageDraw.Draw(canvas), rng.uniform(0.45, 0.65)

        def box(bottom: float, wide: float, high: float) -> list[float]:
            left = rng.uniform(-wide / 3, 1 - 2 * wide / 3)
            return [left * width, (bottom - high) * height, (left + wide) * width, bottom * height]

        pen.rectangle([0, horizon * height, width, height], _ROAD)
        for _ in range(rng.integer(1, 3)):
            pen.rectangle(box(horizon, rng.uniform(0.15, 0.35), rng.uniform(0.2, 0.5)), _BUILDING)
        for _ in range(rng.integer(1, 2)):
            pen.ellipse(
                box(horizon + 0.05, rng.uniform(0.14, 0.25), rng.uniform(0.25, 0.45)), _TREE
            )
        for _ in range(rng.integer(1, 2)):
            body = box(
                rng.uniform(horizon + 0.15, 1), rng.uniform(0.2, 0.3), rng.uniform(0.14, 0.22)
            )
            pen.rounded_rectangle(body, height / 16, _CAR)
        left, top, right, bottom = box(rng.uniform(0.4, 0.75), 0.17, 0.24)
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], _SIGN)
        return torch.from_numpy(np.array(canvas))


@dataclasses.dataclass(frozen=True)
class Unlabelled:
    """Hides the labels of `scenes`, as a real target domain would."""

    scenes: Streets

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Tensor:
        return self.scenes[index][0]


def _surface(colour: tuple[float, ...], grain: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """Return a random texture (3, H, W) around `colour`."""
    noise = torch.randn(1, 1, size[0] // grain[0] + 1, size[1] // grain[1] + 1)
    texture = F.interpolate(noise, size, mode="bilinear")[0]
    return (torch.tensor(colour) + 0.07 * torch.randn(3))[:, None, None] + 0.1 * texture


def _dusk(image: Tensor) -> Tensor:
    """Apply the domain shift: paler colours, orange light, fog that thickens upward, and noise."""
    pale = torch.lerp(image, image.mean(0), rng.uniform(0.4, 0.6))
    lit = pale * torch.tensor([0.75, 0.55, 0.45])[:, None, None] * rng.uniform(0.8, 1.1)
    fog = torch.linspace(rng.uniform(0.45, 0.6), 0.2, image.shape[1])[:, None]
    foggy = torch.lerp(lit, torch.tensor([0.45, 0.4, 0.5])[:, None, None], fog)
    return foggy + 0.04 * torch.randn(image.shape)
