"""The training and validation samples of the perceptual task.

After `transfer.finish_batch`, a batch has these keys, both floats in [0, 1]:
    image: (B, 3, H, W), what the network sees: the clean image, or a degraded one.
    target: (B, 3, H, W), the clean image.

Workers hand over uint8, so that little is copied. To train, that is a crop as `pixels`
(T, h, w, 3), where T is 1 for a clean image alone, or 2 for an input and its target. To score, it
is `input_pixels` and `target_pixels` (3, H, W); an input that the worker degraded is `image`.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from amp_zoo.data import rng
from amp_zoo.data.augment import draw_colours, draw_noise_seed, draw_window
from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.clips import Clip, FrameCache
from amp_zoo.data.crops import cut_out, from_uint8
from amp_zoo.data.images import shrink
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.engine.task_types import Samples
from amp_zoo.tasks.perceptual.config import DataConfig
from amp_zoo.tasks.perceptual.data.degradation import degrade
from amp_zoo.tasks.perceptual.data.layouts import Files, find_split

log = logging.getLogger(__name__)

_HARMLESS_ZOOM = 1.5  # beyond what `data.zoom` asks for


@dataclasses.dataclass(frozen=True)
class PerceptualData:
    """The samples to train on and to score."""

    train: Samples
    validation: Samples


def load_data(config: DataConfig, broken: BrokenFiles, record: DataRecord) -> PerceptualData:
    """Find the images that `config` names, and split them for training and validation."""
    reader = ImageReader(broken, config.white_level)
    train, validation = find_split(config, reader, record)
    validation = evenly_spaced(validation, config.val_samples)
    log.info("Data: %d images to train on, and %d to score.", len(train), len(validation))
    return PerceptualData(
        TrainSamples(train, config, reader), ValidationSamples(validation, config, reader)
    )


class TrainSamples:
    """A random crop of each image, with the random numbers of its augmentation."""

    def __init__(self, files: Sequence[Files], config: DataConfig, reader: ImageReader) -> None:
        # As frames of one clip, an input and its target are checked to have the same size.
        self.clips = [Clip(paths[0], paths, reader) for paths in files]
        self.cache = FrameCache(config.max_side, config.cache_megabytes * 2**20)
        self.config = config

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        config, clip = self.config, self.clips[index]
        images = self.cache.read(clip, 0, len(clip))
        self._warn_if_small(clip, images[0])
        window = draw_window(images[0].shape[1:], config.crop, config.zoom)
        sample: dict[str, Any] = {"pixels": cut_out(images, window), "mirror": rng.bernoulli(0.5)}
        if config.colour_jitter:
            sample["colours"] = draw_colours(config.colour_jitter)
        if config.noise:
            sample["noise_seed"] = draw_noise_seed()
        return sample

    def _warn_if_small(self, clip: Clip, image: Tensor) -> None:
        """Warn, once, of an image that must be much enlarged to fill the crop."""
        height, width = image.shape[1:]
        zoom = max(self.config.crop[0] / height, self.config.crop[1] / width)
        if zoom > _HARMLESS_ZOOM * max(1.0, *self.config.zoom):
            clip.reader.warn_once(
                "small",
                f"{clip.path} is enlarged {zoom:.1f} times, from {height}×{width}, to fill "
                "data.crop. Scoring and prediction enlarge nothing, so if most images are this "
                "small, lower data.crop.",
            )


class ValidationSamples:
    """Whole images. They are degraded on the CPU, so every device is scored on the same pixels."""

    def __init__(self, files: Sequence[Files], config: DataConfig, reader: ImageReader) -> None:
        self.clips = [Clip(paths[0], paths, reader) for paths in files]
        self.config = config

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        images = [shrink(x, self.config.max_side) for x in self.clips[index].frames()]
        if not self.config.degrades:
            return {"input_pixels": images[0], "target_pixels": images[-1]}
        image = degrade(from_uint8(images[0])[None], self.config)[0]
        return {"image": image, "target_pixels": images[-1]}
