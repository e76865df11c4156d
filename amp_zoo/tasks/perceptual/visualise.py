"""Make the images for TensorBoard."""

import torch
from torch import Tensor


def tensorboard_images(image: Tensor, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the three images (3, H, W) side by side, and the prediction's magnified error.

    They have no caption, so that they are the data pixel for pixel. The report labels them.
    """
    return {
        "input_output_target": torch.cat([image, prediction, target], dim=2),
        "error_times_4": (4 * (prediction - target).abs()).clamp(max=1),
    }
