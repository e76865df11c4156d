"""`export.format=onnx` and `pt2`: trace a task's prediction, and check it at several sizes.

Limits:
- ProDA and R-CNN resize an 8-bit image in 8 bits, and the file resizes floats. So it matches
  `predict` on the float image, and may differ a little from `mode=predict` on the image's file.
- ONNX keeps only the traced side of an `if` on the image's size. That is noticed only if one of
  `CHECKED_SIZES` takes the other side.
- Where a resized side falls exactly on half a pixel, the file may round it the other way.
- Loops are unrolled, so the shared pyramid's file repeats its work for each level and iteration.
- On torch 2.11, PWC-lite can be traced only for a fixed size, and ONNX is untested.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amp_zoo.data.images import resize, to_float
from amp_zoo.data.photos import sample_photos
from amp_zoo.engine.support.hooks import predictor_of
from amp_zoo.engine.task import Task
from amp_zoo.engine.task_types import Infer, Predictor
from amp_zoo.errors import UserError, first_line
from amp_zoo.export import formats
from amp_zoo.export.agreement import IN_FP16, IN_FP32, require_agreement
from amp_zoo.export.pipeline import Pipeline
from amp_zoo.precision.policy import Policy
from amp_zoo.runs.config import ExportConfig

log = logging.getLogger(__name__)

Size = tuple[int, int]

# Wide and tall, odd and even, small and large. The first that the network takes is traced.
CHECKED_SIZES = ((203, 301), (192, 128), (256, 256), (331, 142), (33, 47), (448, 704))
_FEWEST_CHECKS = 3
_SHIFT = (1, 2)  # pixels down and to the right, from one frame of a check to the next


class _Check(NamedTuple):
    size: Size
    images: list[Tensor]
    expected: dict[str, Tensor]


@torch.no_grad()
def export_graph(task: Task, infer: Infer, config: ExportConfig, keep_fp32: Sequence[str]) -> bytes:
    """Return the content of a checked `.onnx` or `.pt2` file.

    It takes images of `config.size`. With None it takes any, or else, with a warning, the task's
    typical size. In `amp`, the modules of `keep_fp32` stay in fp32, as do those of the task's set.

    Raises:
        UserError: If the task cannot be exported, or if the export differs from the original.
    """
    format, size = config.format, config.size
    predictor = predictor_of(task, f"export.format={format}", "Or use export.format=state_dict.")
    formats.require_packages(format)
    policy = Policy(config.precision, torch.device("cpu"), keep_fp32=keep_fp32)
    pipeline = Pipeline(task.eval(), predictor, policy).eval()
    if pipeline.has_fp16:
        kept = ", ".join(dict.fromkeys([*task.keep_fp32, *keep_fp32])) or "nothing"
        log.info("The file will run in fp16. Kept in fp32: %s.", kept)
    log.info("Tracing the network, with its pre- and post-processing. That can take minutes.")
    if size is None:
        try:
            return _export_and_check(pipeline, predictor, infer, format, CHECKED_SIZES)
        except UserError:
            raise
        except Exception as error:  # the exporters and the user's network may raise anything
            size = predictor.typical_size
            log.warning(
                "The network does not export for any image size: %s. Trying a FIXED SIZE of "
                "height %d and width %d. Choose another with export.size=[HEIGHT,WIDTH].",
                _cause(error),
                *size,
            )
    try:
        return _export_and_check(pipeline, predictor, infer, format, [size] * _FEWEST_CHECKS)
    except Exception as error:
        instead = "Use export.format=state_dict, or amp_zoo.load."
        if pipeline.has_fp16:
            instead = (
                "mode=diagnose precision=amp finds the modules for precision.keep_fp32. "
                "Or use export.precision=fp32."
            )
        raise UserError(
            f"export.format={format}: {type(predictor.network).__name__} does not export at "
            f"{_describe(size)}: {_cause(error)}. Nothing is written. {instead}"
        ) from error


def _export_and_check(
    pipeline: Pipeline, predictor: Predictor, infer: Infer, format: str, sizes: Sequence[Size]
) -> bytes:
    """Export for any size, or for just one if `sizes` has no other, and compare at each."""
    inputs, outputs, any_size = predictor.inputs, predictor.outputs, len(set(sizes)) > 1
    checks = _run_original(predictor, infer, sizes)
    with pipeline.in_precision():
        content = formats.serialise(
            pipeline, checks[0].images, format, inputs, outputs, names_of(predictor), any_size
        )
    run = formats.open_runner(content, format, pipeline.has_fp16)
    limits = IN_FP16 if pipeline.has_fp16 else IN_FP32
    for size, images, expected in checks:
        try:
            require_agreement(dict(zip(outputs, run(images), strict=True)), expected, limits)
        except Exception as error:
            raise RuntimeError(f"the check at {_describe(size)} failed: {_cause(error)}") from None
    if not any(check.expected[outputs[0]].numel() for check in checks):
        log.warning("Nothing was detected in the check's photos, so no detection was compared.")
    runtime = "ONNX Runtime" if format == "onnx" else "torch"
    log.info(
        "The export takes %s. In %s it agrees with the original at %s.",
        "any image size that the network does" if any_size else "one image size",
        runtime + ", with each fp16 value rounded," * pipeline.has_fp16,
        ", ".join(dict.fromkeys(_describe(check.size) for check in checks)),
    )
    return content


def names_of(predictor: Predictor) -> dict[str, list[str]]:
    """Return the names of the classes and of the keypoints, as far as the task has any."""
    names = {"class_names": predictor.class_names, "keypoint_names": predictor.keypoint_names}
    return {key: list(values) for key, values in names.items() if values}


def _run_original(predictor: Predictor, infer: Infer, sizes: Sequence[Size]) -> list[_Check]:
    """Predict at each size that the network takes. It may need multiples of its stride, say."""
    checks, refusals = [], {}
    for number, size in enumerate(sizes):
        images = _check_images(number, size, len(predictor.inputs))
        try:
            result = predictor.predict(images, infer)
        except Exception as error:  # a user's network may raise anything
            refusals[_describe(size)] = _cause(error)
            continue
        expected = result if isinstance(result, dict) else {predictor.outputs[0]: result}
        if set(expected) != set(predictor.outputs):
            raise UserError(
                f"The Predictor's outputs are {', '.join(predictor.outputs)}, but its predict "
                f"returns {', '.join(result) if isinstance(result, dict) else 'one tensor'}."
            )
        checks.append(_Check(size, images, expected))
    if refusals:
        message = f"the original fails at {', '.join(refusals)} ({next(iter(refusals.values()))})"
        if len(checks) < _FEWEST_CHECKS:
            raise RuntimeError(message)
        log.warning("Not every size is checked: %s.", message)
    return checks


def _check_images(number: int, size: Size, count: int) -> list[Tensor]:
    """Return `count` frames of one photo that moves."""
    photos = sample_photos("train", 512)
    photo = resize(to_float(photos[number % len(photos)]), size).clamp(0, 1)
    return [photo.roll([n * x for x in _SHIFT], (1, 2)).contiguous() for n in range(count)]


def _describe(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def _cause(error: BaseException) -> str:
    """Return the first line of the innermost error. The exporters wrap it in general advice."""
    while error.__cause__:
        error = error.__cause__
    return first_line(error)[:300]
