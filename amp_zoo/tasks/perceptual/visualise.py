"""Make the images for TensorBoard."""

from torch import Tensor

from amp_zoo.data.captions import side_by_side


def tensorboard_images(image: Tensor, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the three images (3, H, W) side by side, and the prediction's magnified error."""
    error = (4 * (prediction - target).abs()).clamp(max=1)
    panels = {"input": image, "prediction": prediction, "truth": target}
    return {
        "input_output_target": side_by_side(panels),
        "error_times_4": side_by_side({"error, times 4": error}),
    }
