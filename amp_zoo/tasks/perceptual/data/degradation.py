"""Degrade clean images, so that the network learns to restore them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from amp_zoo.data.augment import seeded_noise
from amp_zoo.data.images import resize
from amp_zoo.tasks.perceptual.config import DataConfig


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
