"""`task.augment`: a user's transform of the training samples, called as torchvision's v2 are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_zoo.data.images import to_float
from amp_zoo.engine.task_types import Samples
from amp_zoo.errors import UserError
from amp_zoo.tasks.own_parts.building import build, describe, explain, trial_run
from amp_zoo.tasks.own_parts.config import Section

AUGMENT_KEY = "task.augment"
_OVERSHOOT = (
    0.5  # bicubic resizing and noise leave [0, 1] by less than this, and normalising by more
)


class AugmentError(RuntimeError):
    """The transform failed on a sample. A `UserError` there would mark the file as broken."""


class AugmentedSamples:
    """Training samples that have each passed through `augment`, a task's use of the transform."""

    def __init__(self, samples: Samples, augment: Callable[[Any], Any]) -> None:
        self._samples, self._augment = samples, augment
        self.groups = getattr(samples, "groups", None)  # so that the batches are made up as before

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._augment(self._samples[index])


class Augmentation:
    """Applies the user's transform to one sample's tv_tensors, in a data set's `__getitem__`.

    It is no module, so that it stays out of the task's `state_dict`.

    Args:
        section: The value of `task.augment`.
        contract: A sentence on what the transform gets and must return, for the messages.
        fits: Whether the outputs, one for each input, are as the contract says.
            Workers may pickle it, so it is no lambda.
    """

    def __init__(self, section: Section, contract: str, fits: Callable[..., bool]) -> None:
        self.transform = build(section, AUGMENT_KEY, may_be_function=True)
        if type(self.transform).__module__ == "torchvision.transforms.transforms":
            raise UserError(
                f"{AUGMENT_KEY}: {section['_target_']} takes one image, which nothing can follow. "
                f"Use torchvision.transforms.v2.{type(self.transform).__name__}."
            )
        self._contract, self._fits = contract, fits
        if not callable(self.transform):
            raise UserError(
                f"{AUGMENT_KEY}: {section['_target_']} returned {describe(self.transform)}, which "
                f"cannot be called. If it is the transform, add +{AUGMENT_KEY}._partial_=true"
            )

    def check(self, *inputs: Any) -> None:
        """Give the transform a trial run on a dummy sample, before training begins."""
        count = len(inputs)
        trial_run(
            self._apply, inputs, AUGMENT_KEY, self._contract, lambda x: self._all_fit(x, count)
        )

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        """Return one output for each input, even if there is just one."""
        try:
            outputs = self._apply(*inputs)
        except Exception as error:
            given = " and ".join(map(describe, inputs))
            raise AugmentError(
                f"{AUGMENT_KEY}: given {given}, it raised {explain(error)}"
            ) from error
        if not self._all_fit(outputs, len(inputs)):
            returned = describe(outputs, with_range=True)
            raise AugmentError(f"{AUGMENT_KEY}: {self._contract} It returned {returned}.")
        return outputs

    def _apply(self, *inputs: Any) -> Any:
        outputs = self.transform(*inputs)
        return (outputs,) if len(inputs) == 1 else outputs

    def _all_fit(self, outputs: Any, count: int) -> bool:
        return isinstance(outputs, list | tuple) and len(outputs) == count and self._fits(*outputs)


def is_image(value: Any) -> bool:
    """Return whether a transform's output is an RGB image (3, H, W): uint8, or about in [0, 1]."""
    if not (isinstance(value, Tensor) and value.ndim == 3 and len(value) == 3 and value.numel()):
        return False
    if not value.is_floating_point():
        return value.dtype == torch.uint8
    return bool(value.min() > -_OVERSHOOT and value.max() < 1 + _OVERSHOOT)


def as_float_image(image: Tensor) -> Tensor:
    """Return an output that `is_image` as a plain fp32 tensor in [0, 1]."""
    return to_float(image.as_subclass(Tensor)).float().clamp(0, 1)
