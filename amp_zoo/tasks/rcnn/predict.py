"""Detect objects in one image, in memory."""

from typing import Any

from torch import Tensor

from amp_zoo.engine.support.hooks import require_finite
from amp_zoo.engine.task_types import Infer
from amp_zoo.networks.any_size import (
    as_new_symbol,
    fit_long_side,
    is_symbolic,
    resize_antialiased,
    scale_side,
    smaller,
)
from amp_zoo.tasks.rcnn import traceable
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.datasets import network_image
from amp_zoo.tasks.rcnn.results import to_detections, to_results
from amp_zoo.tasks.rcnn.sizes import Sizes


def predict_detections(
    image: Tensor, infer: Infer, model: Any, config: RcnnConfig, sizes: Sizes
) -> dict[str, Tensor]:
    """Return torchvision's dict of detections, in the pixels of the image (3, H, W)."""
    output, network_size = _run_model(image, infer, model, sizes, "the image")
    return to_detections(output, network_size, image.shape[1:], config.mask_pasting)


def predict_results(
    image: Tensor, name: object, infer: Infer, model: Any, config: RcnnConfig, sizes: Sizes
) -> list[dict[str, Any]]:
    """Return the detections as COCO's results. `name` is for an error."""
    output, network_size = _run_model(image, infer, model, sizes, name)
    return to_results(output, network_size, image.shape[1:], config.mask_pasting)


def trace_detections(
    image: Tensor, model: Any, config: RcnnConfig, sizes: Sizes
) -> dict[str, Tensor]:
    """Return what `predict_detections` does for a float image, in a way that can be exported."""
    pixels = _network_image(image, sizes)
    output = traceable.detect(model, pixels)
    kept = output.pop("is_kept").nonzero()[:, 0]
    detections = to_detections(output, pixels.shape[1:], image.shape[1:], config.mask_pasting)
    return {name: values[kept] for name, values in detections.items()}


def _run_model(
    image: Tensor, infer: Infer, model: Any, sizes: Sizes, name: object
) -> tuple[dict[str, Tensor], tuple[int, ...]]:
    """Return the model's output for an image, and the size at which the model saw it."""
    pixels = _network_image(image, sizes)
    # torchvision's filters drop whatever is NaN, so an overflow would look like an empty image.
    unfiltered: list[Tensor] = []
    with (
        model.rpn.head.register_forward_hook(lambda _, __, x: unfiltered.extend([*x[0], *x[1]])),
        model.roi_heads.box_predictor.register_forward_hook(lambda _, __, x: unfiltered.extend(x)),
    ):
        (output,) = infer({"pixels": [pixels]})
    for values in (*unfiltered, *output.values()):
        require_finite(values, name)
    return output, pixels.shape[1:]


def _network_image(image: Tensor, sizes: Sizes) -> Tensor:
    """Return `network_image`, also for a size that is being exported."""
    size = image.shape[1:]
    if not is_symbolic(size):
        return network_image(image, sizes.test_short_side, sizes.max_side)
    by_short_side = [scale_side(x, sizes.test_short_side, smaller(*size)) for x in size]
    scaled = map(smaller, by_short_side, fit_long_side(size, sizes.max_side))
    return resize_antialiased(image[None], [as_new_symbol(side) for side in scaled])[0]
