"""Compute intersection over union (IoU), from a confusion matrix over all scored pixels."""

from torch import Tensor

from amp_zoo.data.images import histogram
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED


def confusion(prediction: Tensor, target: Tensor, class_count: int) -> Tensor:
    """Return the confusion matrix (K, K): rows are true classes, columns predicted ones."""
    cells = class_count**2
    # Ignored pixels go to one more bin, since the host would have to wait for a boolean mask.
    pairs = (target * class_count + prediction).where(target != IGNORED, cells)
    return histogram(pairs.flatten(), cells + 1)[:cells].view(class_count, class_count)


def class_ious(matrix: Tensor) -> Tensor:
    """Return each class's IoU (K,). It is NaN if the class is neither present nor predicted."""
    return matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())
