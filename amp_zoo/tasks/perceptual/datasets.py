"""Samples of an `input` and its clean `target`, each (3, H, W) in [0, 1].

Workers hand over uint8 pixels, and `finish_batch` makes those two of them.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data import rng
from amp_zoo.data.augment import draw_colours, draw_noise_seed, draw_window, recolour, seeded_noise
from amp_zoo.data.clips import Clip, FrameCache
from amp_zoo.data.crops import cut_out, finish_crops, from_uint8, holds
from amp_zoo.data.files import match_files
from amp_zoo.data.images import find_images, resize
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


def load_data(config: DataConfig, broken: BrokenFiles) -> PerceptualData:
    train: Sequence[Files]
    validation: Sequence[Files]
    if config.name == "photos":
        train, validation = ([(x,) for x in photo_files(s)] for s in ("train", "validation"))
    else:
        train = _find(config, require_path(config.root, "data.root"), "data.root", broken)
        if config.val_root:
            validation = _find(config, config.val_root, "data.val_root", broken)
        else:
            train, validation = seeded_split(train, config.val_share, config.split_seed)
    validation = evenly_spaced(validation, config.val_samples)
    log.info("Data: %d pictures to train on, and %d to score.", len(train), len(validation))
    return PerceptualData(Pictures(train, config, True), Pictures(validation, config, False))


def _find(config: DataConfig, root: Path, key: str, broken: BrokenFiles) -> list[Files]:
    if config.name == "images":
        return [(file,) for file in find_images(root, key, broken)]
    inputs, targets = root / config.input_folder, root / config.target_folder
    degraded, clean = find_images(inputs, key, broken), find_images(targets, key, broken)
    return list(match_files(degraded, inputs, clean, targets, broken))


class Pictures:
    """Random crops to train on, or whole pictures to score."""

    def __init__(self, files: Sequence[Files], config: DataConfig, is_training: bool) -> None:
        self.clips = [Clip(paths[0], paths) for paths in files]
        self.cache = FrameCache(config.max_side, is_training * config.cache_megabytes * 2**20)
        self.config, self.is_training = config, is_training

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.clips[index]
        images = self.cache.read(clip, 0, len(clip))
        return self._training_sample(images) if self.is_training else self._scored_sample(images)

    def _training_sample(self, images: list[Tensor]) -> dict[str, Any]:
        config = self.config
        window = draw_window(images[0].shape[1:], config.crop, config.zoom)
        sample: dict[str, Any] = {"pixels": cut_out(images, window), "mirror": rng.bernoulli(0.5)}
        if config.colour_jitter:
            sample["colours"] = draw_colours(config.colour_jitter)
        if config.noise:
            sample["noise_seed"] = draw_noise_seed()
        return sample

    def _scored_sample(self, images: list[Tensor]) -> dict[str, Tensor]:
        """Degrade the input on the CPU, so that every device is scored on the very same pixels."""
        given = images[0]
        if self.config.degrades:
            given = degrade(from_uint8(given)[None], self.config)[0]
        return {"input": given, "target": images[-1]}


def finish_batch(batch: Any, config: DataConfig) -> Any:
    """Turn what the workers hand over into floats, on the batch's device."""
    if holds(batch, "pixels"):
        images = finish_crops(batch, config.crop)
        if "colours" in batch:
            images = recolour(images, batch["colours"])
        given = degrade(images[:, 0], config, batch.get("noise_seed"))
        return {"input": given, "target": images[:, -1]}
    if holds(batch, "input") and holds(batch, "target"):
        return {**batch, "input": from_uint8(batch["input"]), "target": from_uint8(batch["target"])}
    return batch


def degrade(images: Tensor, config: DataConfig, noise_seeds: Tensor | None = None) -> Tensor:
    """Blur, downscale and add noise to (B, 3, H, W), in a camera's order. The size stays.

    Without a seed for each image, the noise comes from the CPU's global generator.
    """
    size = images.shape[-2:]
    if config.blur:
        window = [2 * min(math.ceil(3 * config.blur), side - 1) + 1 for side in size[::-1]]
        images = gaussian_blur(images, window, [config.blur])
    if config.downscale > 1:
        small = resize(images, tuple(max(1, round(side / config.downscale)) for side in size))
        images = F.interpolate(small, size, mode="bicubic")
    if noise_seeds is not None:
        images = images + config.noise * seeded_noise(noise_seeds, images.shape[1:])
    elif config.noise:
        images = images + config.noise * torch.randn(images.shape)
    return images.clamp(0, 1)
