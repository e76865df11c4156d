"""How close a result is to its target, and whether its colours have drifted."""

import math

from skimage.metrics import structural_similarity
from torch import Tensor

_SSIM_WINDOW = 11
_SMALLEST_ERROR = 1e-10  # so a perfect picture scores 100 dB, and leaves a mean finite


def score_picture(output: Tensor, target: Tensor) -> dict[str, float]:
    """Both are (3, H, W) in [0, 1]. A positive `saturation_shift` is an oversaturated output."""
    scores = {"psnr": psnr(output, target)}
    if min(target.shape[1:]) >= _SSIM_WINDOW:
        scores["ssim"] = structural_similarity(
            output.numpy(),
            target.numpy(),
            channel_axis=0,
            data_range=1,
            gaussian_weights=True,
            use_sample_covariance=False,
        )
    scores["colour_shift"] = (output - target).mean((1, 2)).abs().mean().item()
    scores["saturation_shift"] = (_saturation(output) - _saturation(target)).mean().item()
    return scores


def psnr(output: Tensor, target: Tensor) -> float:
    return -10 * math.log10((output - target).square().mean().clamp(min=_SMALLEST_ERROR))


def _saturation(picture: Tensor) -> Tensor:
    """As in HSV."""
    darkest, brightest = picture.aminmax(dim=0)
    return (brightest - darkest) / brightest.clamp(min=1 / 255)
