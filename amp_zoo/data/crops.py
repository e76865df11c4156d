"""Random training crops. A worker only cuts them out as uint8, and the device does the rest.

A sample has its `pixels` (T, h, w, 3) before the zoom, and whether to `mirror` them. Channels come
last, as decoders store them, so that the worker copies whole rows. Images of more than 8 bits
travel as floats.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from amp_zoo.data.images import resize, same_dtype


def cut_out(images: Sequence[Tensor], window: tuple[slice, slice]) -> Tensor:
    """Return the same window of each image (3, H, W), as `pixels`."""
    return torch.stack(same_dtype([image.permute(1, 2, 0)[window] for image in images]))


def holds(batch: Any, key: str) -> bool:
    """Return whether a batch or sample is a mapping with this key. A subclass's may be no dict."""
    return isinstance(batch, Mapping) and key in batch


def collate_crops(samples: list[Any]) -> Any:
    """Stack samples. Crops of different zooms are padded to the largest, and keep their `sizes`."""
    if not holds(samples[0], "pixels"):
        return default_collate(samples)
    crops = same_dtype([sample["pixels"] for sample in samples])
    samples = [{**sample, "pixels": crop} for sample, crop in zip(samples, crops, strict=True)]
    sizes = [tuple(sample["pixels"].shape[1:3]) for sample in samples]
    if len(set(sizes)) == 1:
        return default_collate(samples)
    height, width = map(max, zip(*sizes, strict=True))
    padded = [
        {**sample, "pixels": F.pad(sample["pixels"], [0, 0, 0, width - w, 0, height - h])}
        for sample, (h, w) in zip(samples, sizes, strict=True)
    ]
    return default_collate(padded) | {"sizes": sizes}  # plain numbers, which stay on the host


def finish_crops(batch: Mapping[str, Any], crop: tuple[int, int]) -> Tensor:
    """Zoom and mirror a collated batch, and return floats (B, T, 3, *crop) in [0, 1]."""
    images = from_uint8(batch["pixels"].permute(0, 1, 4, 2, 3))
    if "sizes" in batch:  # torch resizes by one factor at a time
        windows = [x[..., :h, :w] for x, (h, w) in zip(images, batch["sizes"], strict=True)]
        images = torch.stack([resize(window, crop) for window in windows])
    else:
        images = resize(images, crop)
    return images.flip(-1).where(batch["mirror"].view(-1, 1, 1, 1, 1), images)


def from_uint8(images: Tensor) -> Tensor:
    """Return uint8 images as contiguous floats in [0, 1], and any others as they are."""
    if images.dtype != torch.uint8:
        return images
    # Given a plain 255, CUDA would multiply by its reciprocal, which rounds unlike the CPU.
    white = torch.full((), 255.0, device=images.device)
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(white)
