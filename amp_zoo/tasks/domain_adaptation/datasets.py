"""Samples as the workers load them, and batches as the device finishes them.

A training sample pairs a source image with a target image. It holds both as uint8, with the random
parameters of their views, and `finish_batch` renders those. A finished batch has images in [0, 1]:
`source` and its `labels`; the target's `weak` view; and from stage 1 on its `whole` image, its
`strong` view, the matrices `weak_view` (of the whole) and `strong_view` (of the weak), and `uncut`.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data import rng
from amp_zoo.data.images import histogram, resize, shrink, to_float
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.domain_adaptation import layouts, synthetic, views
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.layouts import Domains, LabelledPictures, Pictures

log = logging.getLogger(__name__)

_COUNTED_PICTURES = 300
# A batch holds these as lists, since images differ in size and strong views in their changes.
_LISTED = ("source_pixels", "source_labels", "tone_pixels", "target_pixels", "strong_parameters")


def class_names(config: DataConfig) -> list[str]:
    if config.name == "streets":
        return synthetic.CLASS_NAMES
    if config.name == "gta5_cityscapes":
        return list(layouts.CITYSCAPES_CLASSES.values())
    if len(config.class_names) < 2:
        raise UserError("data.class_names is needed here, like data.class_names=[sky,road,car].")
    return list(config.class_names)


def load_domains(config: DataConfig, broken: BrokenFiles) -> Domains:
    if config.name == "streets":
        log.info("Data: synthetic streets. The source is by day, the target in fog at dusk.")
        return synthetic.drawn_domains(config.size, config.val_samples)
    domains = layouts.find_domains(config, broken)
    _require_classes(_classes_in(domains.source, config, broken), config)
    _classes_in(domains.validation, config, broken)
    first = next(readable(domains.target.__getitem__, range(len(domains.target)), broken), None)
    if first is None:
        raise UserError(f"No target picture can be read. {broken.reasons[-1]}")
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


def _classes_in(pictures: LabelledPictures, config: DataConfig, broken: BrokenFiles) -> set[int]:
    """Refuses colours and unknown ids now, and not hours from now. GTA5's are known to be right."""
    indices = evenly_spaced(range(len(pictures)), None if config.name == "label_folders" else 20)
    if len(indices) > _COUNTED_PICTURES:
        log.info("Checking %d label maps.", len(indices))
    found: set[int] = set()
    for labels in readable(pictures.labels, indices, broken):
        found.update(labels.flatten().bincount().nonzero()[:, 0].tolist())
    if not found:
        raise UserError(f"No label map can be read. {broken.reasons[-1]}")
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


def readable(
    read: Callable[[int], Tensor], indices: Iterable[int], broken: BrokenFiles
) -> Iterator[Tensor]:
    for index in indices:
        with broken.skippable():
            yield read(index)


def class_weights(
    source: LabelledPictures, class_count: int, balance: float, broken: BrokenFiles
) -> Tensor:
    """Each class's share of the source's pixels, to the power of −`balance`."""
    if not balance:
        return torch.ones(class_count)
    counts = torch.zeros(class_count)
    for labels in readable(
        source.labels, evenly_spaced(range(len(source)), _COUNTED_PICTURES), broken
    ):
        counts += labels.flatten().bincount(minlength=class_count)[:class_count]
    return (counts / counts.sum().clamp(min=1)).clamp(min=1e-3) ** -balance


def match_tones(image: Tensor, model: Tensor) -> Tensor:
    """Give each channel of a uint8 picture the histogram of `model`'s."""
    given, goal = (histogram(x.flatten(1), 256) / x[0].numel() for x in (image, model))
    levels = torch.searchsorted(goal.cumsum(1), given.cumsum(1) - given / 2).clamp(max=255)
    return levels.to(torch.uint8).gather(1, image.flatten(1).long()).view(image.shape)


def _covering_size(image: Tensor, config: DataConfig) -> tuple[int, ...]:
    scale = max(wanted / side for wanted, side in zip(config.size, image.shape[1:], strict=True))
    return tuple(round(side * scale) for side in image.shape[1:])


def network_image(image: Tensor, config: DataConfig) -> Tensor:
    """Scale uint8 (3, H, W), keeping its shape, until it just covers `data.size`."""
    return resize(image, _covering_size(image, config))


@dataclasses.dataclass(frozen=True)
class TrainSamples:
    """Decodes the images and draws the random numbers. `finish_batch` does all the rest.

    The `_pixels` are (H, W, 3), as they are decoded: reordering them would cost the worker time.
    """

    domains: Domains
    config: DataConfig
    target_views: Literal["none", "weak", "all"]

    def __len__(self) -> int:
        return len(self.domains.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, labels = self.domains.source[index]
        image = self._not_huge(image)
        if labels.numel() > 2 * image[0].numel():
            labels = F.interpolate(labels[None, None], image.shape[1:], mode="nearest-exact")[0, 0]
        sample: dict[str, Any] = {"source_pixels": image.permute(1, 2, 0), "source_labels": labels}
        sample["tone_pixels"] = None
        if self.config.match_tones and rng.bernoulli(self.config.match_tones):
            sample["tone_pixels"] = self._draw_target().permute(1, 2, 0)
        sample["source_view"] = self._draw_weak_view(image)
        if self.target_views != "none":
            image = self._draw_target()
            sample["target_pixels"] = image.permute(1, 2, 0)
            sample["weak_view"] = self._draw_weak_view(image)
        if self.target_views == "all":
            sample["strong_parameters"] = views.draw_strong_view(self.config.crop)
        return sample

    def _draw_target(self) -> Tensor:
        return self._not_huge(rng.choice(self.domains.target))

    def _draw_weak_view(self, image: Tensor) -> Tensor:
        size = _covering_size(image, self.config)
        return views.draw_weak_view(size, self.config.crop, self.config.zoom)

    def _not_huge(self, image: Tensor) -> Tensor:
        """Shrink to twice the size that is needed: a camera's photos would fill shared memory."""
        return shrink(image, 2 * max(_covering_size(image, self.config)))


@dataclasses.dataclass(frozen=True)
class ValidationSamples:
    """The `whole` image at the network's size, and its `labels` at their own."""

    pictures: LabelledPictures
    config: DataConfig

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, labels = self.pictures[index]
        return {"whole": network_image(image, self.config), "labels": labels}


@dataclasses.dataclass(frozen=True)
class TargetSamples:
    """Each `whole` target image at `data.size`, for the passes between the trained stages."""

    pictures: Pictures
    config: DataConfig

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"whole": resize(self.pictures[index], self.config.size)}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {key: x if key in _LISTED else default_collate(x) for key, x in columns.items()}


def finish_batch(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Any]:
    """Render a batch's views, on its device. Images that are floats already pass through."""
    finished = {key: x for key, x in batch.items() if key not in _LISTED}
    if "source_pixels" in batch:
        finished |= _render_source(batch, config)
    if "target_pixels" in batch:
        finished |= _render_target(batch, config)
    if "whole" in finished and finished["whole"].dtype == torch.uint8:
        finished["whole"] = to_float(finished["whole"])
    if "labels" in finished and finished["labels"].dtype == torch.uint8:
        finished["labels"] = finished["labels"].long()
    return finished


def _render_source(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Tensor]:
    images = []
    for pixels, tones in zip(batch["source_pixels"], batch["tone_pixels"], strict=True):
        image = pixels.permute(2, 0, 1)
        if tones is not None:
            image = match_tones(image, tones.permute(2, 0, 1))
        images.append(network_image(image, config))
    return {
        "source": views.render_images(images, batch["source_view"], config.crop),
        "labels": views.render_labels(batch["source_labels"], batch["source_view"], config.crop),
    }


def _render_target(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Tensor]:
    images = [pixels.permute(2, 0, 1) for pixels in batch["target_pixels"]]
    covering = [network_image(image, config) for image in images]
    weak = views.render_images(covering, batch["weak_view"], config.crop)
    if "strong_parameters" not in batch:
        return {"weak": weak}
    strong, uncut = views.render_strong(weak, batch["strong_parameters"])
    return {
        "weak": weak,
        # The teachers take whole images in batches, so these are all of `data.size`. Compiled code
        # needs the same strides at each step.
        "whole": torch.stack([resize(image, config.size) for image in images]).contiguous(),
        "strong": strong,
        "strong_view": torch.stack([x.view for x in batch["strong_parameters"]]),
        "uncut": uncut,
    }
