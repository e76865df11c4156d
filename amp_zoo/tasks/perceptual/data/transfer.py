"""Finish a batch on the device. `datasets.py` lists the keys, before and after."""

from typing import Any

from amp_zoo.data.augment import recolour
from amp_zoo.data.crops import finish_crops, from_uint8, holds
from amp_zoo.tasks.perceptual.config import DataConfig
from amp_zoo.tasks.perceptual.data.degradation import degrade


def finish_batch(batch: Any, config: DataConfig) -> Any:
    """Turn what the workers hand over into float images. Any other batch passes through."""
    if holds(batch, "pixels"):
        images = finish_crops(batch, config.crop)
        if "colours" in batch:
            images = recolour(images, batch["colours"])
        image = degrade(images[:, 0], config, batch.get("noise_seed"))
        return {"image": image, "target": images[:, -1]}
    if holds(batch, "target_pixels"):
        image = batch["image"] if "image" in batch else from_uint8(batch["input_pixels"])
        return {"image": image, "target": from_uint8(batch["target_pixels"])}
    return batch
