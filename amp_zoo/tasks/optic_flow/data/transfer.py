"""Finish a batch on the device. `datasets.py` lists the keys, before and after."""

from typing import Any

from amp_zoo.data.augment import recolour
from amp_zoo.data.crops import finish_crops, from_uint8, holds
from amp_zoo.tasks.optic_flow.data.synthetic import render


def finish_batch(batch: Any, crop: tuple[int, int]) -> Any:
    """Turn what the workers hand over into float images. Any other batch passes through."""
    if holds(batch, "scene"):
        frames = render(batch["scene"], "train", crop)
    elif holds(batch, "pixels"):
        frames = finish_crops(batch, crop)
    elif holds(batch, "whole_pixels"):
        finished = dict(batch)
        finished["image"] = from_uint8(finished.pop("whole_pixels"))
        return finished
    else:
        return batch
    image = recolour(frames, batch["colours"]) if "colours" in batch else frames
    return {"frames": frames, "image": image}
