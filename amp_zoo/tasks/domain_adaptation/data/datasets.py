"""Load the data of both domains, and make the samples that workers hand to the device.

A training sample pairs a source image with a target image. It holds both as uint8 (the keys that
end in `_pixels`), with the random parameters of their views. `transfer.finish_batch` renders those
into the keys below. Images are floats in [0, 1], (h, w) is `data.crop`, and (H, W) is `data.size`.

In every trained stage:
    source_image (N, 3, h, w), source_labels (N, h, w): the weak view of the source image
    source_view (N, 3, 3): that view's affine matrix
With the adversarial loss, and from stage 1 on:
    weak_image (N, 3, h, w): the weak view of the target image
    weak_view (N, 3, 3): the affine matrix from the weak view to the whole image
From stage 1 on:
    weak_view (N, h/4, w/4, 2), only with `task.augment`: a sampling grid in place of that matrix
    whole_image (N, 3, H, W): the whole target image, for the teacher and the labeller
    strong_image (N, 3, h, w): the strong view
    strong_view (N, 3, 3): the affine matrix from the strong view to the weak one
    uncut, bool (N, h, w): false inside the strong view's cutout
In validation, prediction and the passes between stages:
    image (N, 3, at least H, at least W), from the workers' `pixels`
    target (1, height, width), in validation only: the true classes, at the label map's size
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.data import rng
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import resize, same_dtype, shrink
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.errors import UserError, first_few
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.data import layouts, synthetic, views
from amp_zoo.tasks.domain_adaptation.data.augment import ImageAugmentation
from amp_zoo.tasks.domain_adaptation.data.layouts import Domains, Images, LabelledImages

log = logging.getLogger(__name__)

_COUNTED_IMAGES = 300
# A batch holds these as lists, since images differ in size, and strong views in their changes.
LISTED_KEYS = (
    "source_pixels",
    "source_label_pixels",
    "tone_pixels",
    "target_pixels",
    "augmented_pixels",
    "origins",
    "strong_parameters",
)


def class_names(config: DataConfig) -> list[str]:
    """Return the name of each class, without reading any file."""
    if config.name == "streets":
        return synthetic.CLASS_NAMES
    if config.name == "gta5_cityscapes":
        return list(layouts.CITYSCAPES_CLASSES.values())
    if len(config.class_names) < 2:
        raise UserError("data.class_names is needed here, like data.class_names=[sky,road,car].")
    return list(config.class_names)


def load_data(config: DataConfig, broken: BrokenFiles, record: DataRecord) -> Domains:
    """Find and check the source, target and validation images."""
    if config.name == "streets":
        log.info("Data: synthetic streets. The source is by day, the target in fog at dusk.")
        return synthetic.synthetic_domains(config.size, config.val_samples)
    domains = layouts.find_domains(config, ImageReader(broken, config.white_level), record)
    if not record.needs_training_data:
        _classes_in(domains.validation, config, broken)
        log.info("Data: %d validation images.", len(domains.validation))
        return domains
    _require_classes(_classes_in(domains.source, config, broken), config)
    _classes_in(domains.validation, config, broken)
    first = next(readable(domains.target.__getitem__, range(len(domains.target)), broken), None)
    if first is None:
        raise UserError(f"No target image can be read. {broken.reasons[-1]}")
    height, width = first.shape[1:]
    fitting_height = round(config.size[1] * height / width)
    if not 0.9 < fitting_height / config.size[0] < 1.1:
        log.warning(
            "data.size=%s distorts the target's %d×%d images for the teachers. "
            "Set data.size=[%d,%d], and a data.crop that fits in it.",
            *(list(config.size), width, height, fitting_height, config.size[1]),
        )
    log.info(
        "Data: %d source, %d target and %d validation images.",
        *(len(domains.source), len(domains.target), len(domains.validation)),
    )
    return domains


def _classes_in(images: LabelledImages, config: DataConfig, broken: BrokenFiles) -> set[int]:
    """Return the classes that occur in the label maps.

    Reading the maps reports colours and unknown ids now, and not hours into the run. GTA5's and
    Cityscapes' are known to be right, so only a few of them are read.
    """
    indices = evenly_spaced(range(len(images)), None if config.name == "label_folders" else 20)
    if len(indices) > _COUNTED_IMAGES:
        log.info("Checking %d label maps.", len(indices))
    present: set[int] = set()
    for labels in readable(images.labels, indices, broken):
        present.update(labels.flatten().bincount().nonzero()[:, 0].tolist())
    if not present:
        raise UserError(f"No label map can be read. {broken.reasons[-1]}")
    return present


def _require_classes(present: set[int], config: DataConfig) -> None:
    """Warn of classes that the source never shows, and refuse a source with fewer than two."""
    absent = [name for label, name in enumerate(config.class_names) if label not in present]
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
    """Yield `read(index)` for each index, leaving out the broken files that may be skipped."""
    for index in indices:
        with broken.skippable():
            yield read(index)


def class_weights(
    source: LabelledImages, class_count: int, balance: float, broken: BrokenFiles
) -> Tensor:
    """Return each class's fraction of the source's pixels to the power of −`balance`, (K,)."""
    if not balance:
        return torch.ones(class_count)
    counts = torch.zeros(class_count)
    for labels in readable(
        source.labels, evenly_spaced(range(len(source)), _COUNTED_IMAGES), broken
    ):
        counts += labels.flatten().bincount(minlength=class_count)[:class_count]
    frequencies = counts / counts.sum().clamp(min=1)
    return frequencies.clamp(min=1e-3) ** -balance


def covering_size(image: Tensor, config: DataConfig) -> tuple[int, ...]:
    """Return the smallest size of the image's aspect ratio that covers `data.size`."""
    scale = max(needed / side for needed, side in zip(config.size, image.shape[1:], strict=True))
    return tuple(round(side * scale) for side in image.shape[1:])


def network_image(image: Tensor, config: DataConfig) -> Tensor:
    """Resize (3, H, W), keeping its aspect ratio, until it just covers `data.size`."""
    return resize(image, covering_size(image, config))


@dataclasses.dataclass(frozen=True)
class TrainSamples:
    """Decodes a source and a target image, and chooses the random parameters of their views.

    The `_pixels` images are (H, W, 3), as they are decoded: reordering them would cost the worker
    time.
    """

    domains: Domains
    config: DataConfig
    target_views: Literal["none", "weak", "all"]
    augment: ImageAugmentation | None = None

    def __len__(self) -> int:
        return len(self.domains.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, labels = self.domains.source[index]
        image = self._limit_size(image)
        if self.augment or labels.numel() > 2 * image[0].numel():
            labels = F.interpolate(labels[None, None], image.shape[1:], mode="nearest-exact")[0, 0]
        if self.augment:
            image, labels, _ = self.augment(image, labels)
        sample: dict[str, Any] = {
            "source_pixels": image.permute(1, 2, 0),
            "source_label_pixels": labels,
        }
        sample["tone_pixels"] = None
        if self.config.match_tones and rng.bernoulli(self.config.match_tones):
            sample["tone_pixels"] = self._random_target_image().permute(1, 2, 0)
        sample["source_view"] = self._random_weak_view(image)
        if self.target_views != "none":
            image = self._random_target_image()
            sample["target_pixels"] = image.permute(1, 2, 0)
            if self.augment:
                image, _, sample["origins"] = self.augment(image)
                sample["augmented_pixels"] = image.permute(1, 2, 0)
            sample["weak_view"] = self._random_weak_view(image)
        if self.target_views == "all":
            sample["strong_parameters"] = views.random_strong_view(self.config.crop)
        return sample

    def _random_target_image(self) -> Tensor:
        return self._limit_size(rng.choice(self.domains.target))

    def _random_weak_view(self, image: Tensor) -> Tensor:
        size = covering_size(image, self.config)
        return views.random_weak_view(size, self.config.crop, self.config.zoom)

    def _limit_size(self, image: Tensor) -> Tensor:
        """Shrink to twice the size that is needed: a camera's photos would fill shared memory."""
        return shrink(image, 2 * max(covering_size(image, self.config)))


@dataclasses.dataclass(frozen=True)
class ValidationSamples:
    """Gives an image's `pixels` at the network's size, and its `target` at the label map's."""

    images: LabelledImages
    config: DataConfig

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, labels = self.images[index]
        return {"pixels": network_image(image, self.config), "target": labels}


@dataclasses.dataclass(frozen=True)
class TargetSamples:
    """Gives each target image's `pixels` at `data.size`, for the passes between trained stages."""

    images: Images
    config: DataConfig

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"pixels": resize(self.images[index], self.config.size)}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack the samples' tensors, but keep those of `LISTED_KEYS` as lists."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    if "pixels" in columns:
        columns["pixels"] = same_dtype(columns["pixels"])
    return {key: x if key in LISTED_KEYS else default_collate(x) for key, x in columns.items()}
