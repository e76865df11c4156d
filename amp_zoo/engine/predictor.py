"""`Predictor`: how a built-in task turns images in memory into its result."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from amp_zoo.engine.task import Infer, Task
from amp_zoo.errors import UserError

Prediction = Tensor | dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A task's pre-processing, network and post-processing, for `amp_zoo.load` and for exporting.

    Attributes:
        network: The module that has all the weights that `predict` uses.
        predict: Maps images (3, H, W) of one size, uint8 or float, to the result at that size.
        inputs: The name of each image.
        outputs: The name of the result, or the keys of its dict.
        typical_size: The height and width of an export, if the network takes just one.
        white_level: The value of white in files of more than 8 bits.
        class_names: The name of each class id or label.
        traceable: Does what `predict` does for float images, if `torch.export` cannot trace that.
    """

    network: nn.Module
    predict: Callable[[Sequence[Tensor], Infer], Prediction]
    inputs: Sequence[str]
    outputs: Sequence[str]
    typical_size: tuple[int, int]
    white_level: float | None = None
    class_names: Sequence[str] = ()
    traceable: Callable[[Sequence[Tensor]], Prediction] | None = None


def predictor_of(task: Task, purpose: str, instead: str) -> Predictor:
    """Return the task's predictor. If it has none, refuse `purpose`, and suggest `instead`."""
    if not hasattr(type(task), "predictor"):
        raise UserError(
            f"{purpose} is for the built-in tasks: amp_zoo does not know the inputs of "
            f"{type(task).__name__}, nor their pre- and post-processing. {instead}"
        )
    return task.predictor()  # type: ignore[operator]
