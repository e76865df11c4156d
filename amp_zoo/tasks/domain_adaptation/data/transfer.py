"""Finish a batch on the device: match histograms, resize, and render the views."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from amp_zoo.data.images import histogram, resize, same_dtype, to_float, to_uint8
from amp_zoo.tasks.domain_adaptation.config import DataConfig
from amp_zoo.tasks.domain_adaptation.data import views
from amp_zoo.tasks.domain_adaptation.data.datasets import LISTED_KEYS, network_image


def finish_batch(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Any]:
    """Turn the workers' pixels into the keys that `datasets` lists. Finished keys pass through."""
    finished = {key: value for key, value in batch.items() if key not in LISTED_KEYS}
    if "source_pixels" in batch:
        finished |= _render_source(batch, config)
    if "target_pixels" in batch:
        finished |= _render_target(batch, config)
    if "pixels" in batch:
        finished["image"] = to_float(finished.pop("pixels"))
    if "target" in batch:
        finished["target"] = batch["target"].long()
    return finished


def _render_source(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Tensor]:
    """Render the weak view of each source image and of its labels."""
    images = []
    for pixels, tones in zip(batch["source_pixels"], batch["tone_pixels"], strict=True):
        image = pixels.permute(2, 0, 1)
        if tones is not None:
            image = match_tones(to_uint8(image), to_uint8(tones).permute(2, 0, 1))
        images.append(network_image(image, config))
    return {
        "source_image": views.render_images(images, batch["source_view"], config.crop),
        "source_labels": views.render_labels(
            batch["source_label_pixels"], batch["source_view"], config.crop
        ),
    }


def _render_target(batch: Mapping[str, Any], config: DataConfig) -> dict[str, Tensor]:
    """Render the weak view of each target image and, from stage 1 on, its other views."""
    images = [pixels.permute(2, 0, 1) for pixels in batch["target_pixels"]]
    augmented = batch.get("augmented_pixels", batch["target_pixels"])
    covering = [network_image(pixels.permute(2, 0, 1), config) for pixels in augmented]
    weak = views.render_images(covering, batch["weak_view"], config.crop)
    if "strong_parameters" not in batch:
        return {"weak_image": weak}
    strong, uncut = views.render_strong(weak, batch["strong_parameters"])
    # The teachers take whole images in batches, so these are all of `data.size`. Compiled code
    # needs the same strides at each step.
    whole = torch.stack(same_dtype([resize(x, config.size) for x in images])).contiguous()
    weak_view = batch["weak_view"]
    if "origins" in batch:
        weak_view = views.render_origins(batch["origins"], weak_view, views.quarter_size(weak))
    return {
        "weak_image": weak,
        "weak_view": weak_view,
        "whole_image": to_float(whole),
        "strong_image": strong,
        "strong_view": torch.stack([x.view for x in batch["strong_parameters"]]),
        "uncut": uncut,
    }


def match_tones(image: Tensor, reference: Tensor) -> Tensor:
    """Match each channel's histogram in a uint8 image (3, H, W) to that of `reference`."""
    fractions = histogram(image.flatten(1), 256) / image[0].numel()
    reference_fractions = histogram(reference.flatten(1), 256) / reference[0].numel()
    quantiles = fractions.cumsum(1) - fractions / 2  # of the middle of each level
    levels = torch.searchsorted(reference_fractions.cumsum(1), quantiles).clamp(max=255)
    return levels.to(torch.uint8).gather(1, image.flatten(1).long()).view(image.shape)
