"""Intersection over union, from a confusion matrix over all scored pixels."""

from torch import Tensor

from amp_zoo.data.images import histogram
from amp_zoo.tasks.domain_adaptation.views import IGNORED


def confusion(predicted: Tensor, truth: Tensor, class_count: int) -> Tensor:
    """Pixel counts (K, K): true classes down, predicted ones across."""
    cells = class_count**2
    # Ignored pixels go to one more bin, since the host would have to wait for a boolean mask.
    pairs = (truth * class_count + predicted).where(truth != IGNORED, cells)
    return histogram(pairs.flatten(), cells + 1)[:cells].view(class_count, class_count)


def class_ious(matrix: Tensor) -> Tensor:
    """NaN for a class that is neither there nor predicted, which mIoU then leaves out."""
    return matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())
