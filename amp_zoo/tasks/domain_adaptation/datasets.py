"""Training samples pair a source picture with a target picture. All pictures are in [0, 1].

`source` and its `labels`; the target's `weak` view; and from stage 1 on its `whole` picture, its
`strong` view, the matrices `weak_view` (of the whole) and `strong_view` (of the weak), and `uncut`.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from amp_zoo import broken_files
from amp_zoo.data import draws
from amp_zoo.data.images import resize, to_float
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.domain_adaptation import layouts, synthetic, views
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.layouts import Domains, LabelledPictures

log = logging.getLogger(__name__)

_COUNTED_PICTURES = 300


def class_names(config: DataConfig) -> list[str]:
    if config.name == "streets":
        return synthetic.CLASS_NAMES
    if config.name == "gta5_cityscapes":
        return list(layouts.CITYSCAPES_CLASSES.values())
    if len(config.class_names) < 2:
        raise UserError("data.class_names is needed here, like data.class_names=[sky,road,car].")
    return list(config.class_names)


def load_domains(config: DataConfig) -> Domains:
    if config.name == "streets":
        log.info("Data: synthetic streets. The source is by day, the target in fog at dusk.")
        return synthetic.drawn_domains(config.size, config.val_samples)
    domains = layouts.find_domains(config)
    _require_classes(_classes_in(domains.source, config), config)
    _classes_in(domains.validation, config)
    first = next(readable(domains.target.__getitem__, range(len(domains.target))), None)
    if first is None:
        raise UserError(f"No target picture can be read. {broken_files.reasons()[-1]}")
    height, width = first.shape[1:]
    if not 0.9 < (fitting := round(config.size[1] * height / width)) / config.size[0] < 1.1:
        log.warning(
            "data.size=%s distorts the target's %d×%d pictures for the teachers. "
            "Set data.size=[%d,%d], and a data.crop that fits in it.",
            *(list(config.size), width, height, fitting, config.size[1]),
        )
    log.info(
        "Data: %d source, %d target and %d validation pictures.",
        *(len(domains.source), len(domains.target), len(domains.validation)),
    )
    return domains


def _classes_in(pictures: LabelledPictures, config: DataConfig) -> set[int]:
    """Refuses colours and unknown ids now, and not hours from now. GTA5's are known to be right."""
    indices = evenly_spaced(range(len(pictures)), None if config.name == "label_folders" else 20)
    if len(indices) > _COUNTED_PICTURES:
        log.info("Checking %d label maps.", len(indices))
    found: set[int] = set()
    for labels in readable(pictures.labels, indices):
        found.update(labels.flatten().bincount().nonzero()[:, 0].tolist())
    if not found:
        raise UserError(f"No label map can be read. {broken_files.reasons()[-1]}")
    return found


def _require_classes(found: set[int], config: DataConfig) -> None:
    absent = [name for label, name in enumerate(config.class_names) if label not in found]
    if absent and config.name == "label_folders":
        problem = f"No label map in data.source has {first_few(absent)}."
        if len(config.class_names) - len(absent) < 2:
            raise UserError(
                f"{problem} Ids count from 0 and {config.ignore_index} is data.ignore_index, so "
                "save a mask of 0 and 255 as 0 and 1."
            )
        log.warning(problem)


def readable(read: Callable[[int], Tensor], indices: Iterable[int]) -> Iterator[Tensor]:
    for index in indices:
        with broken_files.skippable():
            yield read(index)


def class_weights(source: LabelledPictures, class_count: int, balance: float) -> Tensor:
    """Each class's share of the source's pixels, to the power of −`balance`."""
    counts = torch.zeros(class_count)
    for labels in readable(source.labels, evenly_spaced(range(len(source)), _COUNTED_PICTURES)):
        counts += labels.flatten().bincount(minlength=class_count)[:class_count]
    return (counts / counts.sum().clamp(min=1)).clamp(min=1e-3) ** -balance


def match_tones(image: Tensor, model: Tensor) -> Tensor:
    """Give each channel of a uint8 picture the histogram of `model`'s."""
    channels = []
    for own, wanted in zip(image, model, strict=True):
        given, goal = (x.flatten().bincount(minlength=256) / x.numel() for x in (own, wanted))
        levels = torch.searchsorted(goal.cumsum(0), given.cumsum(0) - given / 2).clamp(max=255)
        channels.append(levels.to(torch.uint8)[own.int()])
    return torch.stack(channels)


def network_image(image: Tensor, config: DataConfig) -> Tensor:
    """Scale uint8 (3, H, W), keeping its shape, until it just covers `data.size`."""
    scale = max(wanted / side for wanted, side in zip(config.size, image.shape[1:], strict=True))
    return to_float(resize(image, tuple(round(side * scale) for side in image.shape[1:])))


def whole_image(image: Tensor, config: DataConfig) -> Tensor:
    """The teachers take whole pictures in batches, so these are all of `data.size`."""
    return to_float(resize(image, config.size))


@dataclasses.dataclass(frozen=True)
class TrainSamples:
    domains: Domains
    config: DataConfig
    target_views: Literal["none", "weak", "all"]

    def __len__(self) -> int:
        return len(self.domains.source)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, labels = self.domains.source[index]
        if self.config.match_tones and draws.chance(self.config.match_tones):
            image = match_tones(image, draws.choice(self.domains.target))
        source, view = self._weak(image)
        labels = views.carry_labels(labels[None], view[None], self.config.crop)[0]
        sample = {"source": source, "labels": labels}
        if self.target_views != "none":
            image = draws.choice(self.domains.target)
            sample["weak"], sample["weak_view"] = self._weak(image)
        if self.target_views == "all":
            sample["whole"] = whole_image(image, self.config)
            strong = views.draw_strong_view(sample["weak"])
            sample["strong"], sample["strong_view"], sample["uncut"] = strong
        return sample

    def _weak(self, image: Tensor) -> tuple[Tensor, Tensor]:
        picture = network_image(image, self.config)
        view = views.draw_weak_view(picture.shape[1:], self.config.crop, self.config.zoom)
        return views.render(picture, view, self.config.crop), view


@dataclasses.dataclass(frozen=True)
class ValidationSamples:
    """The `whole` picture at the network's size, and its `labels` at their own."""

    pictures: LabelledPictures
    config: DataConfig

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, labels = self.pictures[index]
        return {"whole": network_image(image, self.config), "labels": labels.long()}
