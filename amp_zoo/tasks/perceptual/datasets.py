"""Samples of an `input` and its clean `target`, each (3, H, W) in [0, 1]."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from amp_zoo.data import draws
from amp_zoo.data.augment import jitter_colours, random_crop
from amp_zoo.data.clips import Clip, FrameCache
from amp_zoo.data.files import match_files
from amp_zoo.data.images import find_images, resize, to_float
from amp_zoo.data.photos import photo_files
from amp_zoo.data.splits import evenly_spaced, seeded_split
from amp_zoo.engine.task import Samples
from amp_zoo.errors import require_path
from amp_zoo.tasks.perceptual.config import DataConfig

log = logging.getLogger(__name__)

Files = tuple[Path, ...]  # a clean picture alone, or a degraded one and its clean partner


@dataclasses.dataclass(frozen=True)
class PerceptualData:
    train: Samples
    validation: Samples


def load_data(config: DataConfig) -> PerceptualData:
    train: Sequence[Files]
    validation: Sequence[Files]
    if config.name == "photos":
        train, validation = ([(x,) for x in photo_files(s)] for s in ("train", "validation"))
    else:
        train = _find(config, require_path(config.root, "data.root"), "data.root")
        if config.val_root:
            validation = _find(config, config.val_root, "data.val_root")
        else:
            train, validation = seeded_split(train, config.val_share, config.split_seed)
    validation = evenly_spaced(validation, config.val_samples)
    log.info("Data: %d pictures to train on, and %d to score.", len(train), len(validation))
    return PerceptualData(Pictures(train, config, True), Pictures(validation, config, False))


def _find(config: DataConfig, root: Path, key: str) -> list[Files]:
    if config.name == "images":
        return [(file,) for file in find_images(root, key)]
    inputs, targets = root / config.input_folder, root / config.target_folder
    return list(match_files(find_images(inputs, key), inputs, find_images(targets, key), targets))


class Pictures:
    """Random crops to train on, or whole pictures to score."""

    def __init__(self, files: Sequence[Files], config: DataConfig, is_training: bool) -> None:
        self.clips = [Clip(paths[0], paths) for paths in files]
        self.cache = FrameCache(config.max_side, is_training * config.cache_megabytes * 2**20)
        self.config, self.is_training = config, is_training

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip, config = self.clips[index], self.config
        pictures = self.cache.read(clip, 0, len(clip))
        if self.is_training:
            pictures = random_crop(pictures, config.crop, config.zoom)
            pictures = pictures.flip(-1) if draws.chance(0.5) else pictures
            pictures = jitter_colours(pictures, config.colour_jitter)
        else:
            pictures = to_float(pictures)
        return {"input": degrade(pictures[0], config), "target": pictures[-1]}


def degrade(picture: Tensor, config: DataConfig) -> Tensor:
    """Blur, downscale and add noise, in a camera's order. The size stays."""
    size = picture.shape[-2:]
    if config.blur:
        window = [2 * min(math.ceil(3 * config.blur), side - 1) + 1 for side in size[::-1]]
        picture = gaussian_blur(picture, window, [config.blur])
    if config.downscale > 1:
        small = resize(picture, tuple(max(1, round(side / config.downscale)) for side in size))
        picture = F.interpolate(small[None], size, mode="bicubic")[0]
    if config.noise:
        picture = picture + config.noise * torch.randn(picture.shape)
    return picture.clamp(0, 1)
