"""Score a predicted image: PSNR, SSIM, and how far its colours have drifted.

Scores are scalar tensors, so that scoring on a device never makes the host wait.
"""

import math

import torch
from torch import Tensor

_SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_SMALLEST_ERROR = 1e-10  # so a perfect image scores 100 dB, and leaves a mean finite


def score_image(prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the scores of a prediction against its target, both (3, H, W) in [0, 1].

    A positive `saturation_shift` means that the prediction is oversaturated.
    """
    scores = {"psnr": psnr(prediction, target)}
    if min(target.shape[1:]) >= _SSIM_WINDOW:
        scores["ssim"] = ssim(prediction, target)
    scores["colour_shift"] = (prediction - target).mean((1, 2)).abs().mean()
    scores["saturation_shift"] = (_saturation(prediction) - _saturation(target)).mean()
    return scores


def psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio in dB, for images in [0, 1]."""
    return -10 * (prediction - target).square().mean().clamp(min=_SMALLEST_ERROR).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean SSIM (Wang et al., 2004) of all windows that lie wholly inside the images."""
    moments = torch.stack([a, b, a * a + b * b, a * b])
    mean_a, mean_b, squares, product = _blur(_blur(moments, -2), -1)
    mean_product, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return (luminance * structure).mean()


def _blur(maps: Tensor, dim: int) -> Tensor:
    """Apply the Gaussian window along one axis. A convolution might round to TF32."""
    radius = _SSIM_WINDOW // 2
    weights = [math.exp(-(x**2) / (2 * _SSIM_SIGMA**2)) for x in range(-radius, radius + 1)]
    length = maps.shape[dim] - 2 * radius
    blurred = torch.zeros_like(maps.narrow(dim, 0, length))
    for start, weight in enumerate(weights):
        blurred.add_(maps.narrow(dim, start, length), alpha=weight / sum(weights))
    return blurred


def _saturation(image: Tensor) -> Tensor:
    """Return each pixel's HSV saturation, (H, W)."""
    darkest, brightest = image.aminmax(dim=0)
    return (brightest - darkest) / brightest.clamp(min=1 / 255)
