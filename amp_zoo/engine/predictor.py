"""`amp_zoo.Predictor`: how a task turns images in memory into its result."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from amp_zoo.engine.later_names import hook
from amp_zoo.engine.task import Infer, Task
from amp_zoo.errors import UserError

Prediction = Tensor | dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A task's pre-processing, network and post-processing. `Task.predictor` returns one.

    `amp_zoo.load(...).predict` calls it, and `export.format=onnx` and `pt2` trace it.

    Args:
        network: The module that has all the weights that `predict` uses.
        predict: Takes a list of RGB images (3, H, W) of one size, and `infer`, which runs the task
            on a batch. Returns a tensor, or a dict of them. The images are float32 in [0, 1],
            or uint8 if they have 8 bits: torchvision's `to_dtype` takes both.
        inputs: The name of each image.
        outputs: The name of the result, or the keys of its dict.
        typical_size: The height and width of an export, if the network takes just one.
        white_level: The value of white in files of more than 8 bits.
        class_names: The name of each class id or label.
        traceable: Does what `predict` does for float images, if `torch.export` cannot trace that.

    Example:
        def predictor(self):
            def predict(images, infer):
                image = to_dtype(images[0], scale=True)
                return infer(image[None] - 0.5, self.net)[0].softmax(0)

            return amp_zoo.Predictor(self.net, predict, outputs=["probabilities"])
    """

    network: nn.Module
    predict: Callable[[Sequence[Tensor], Infer], Prediction]
    inputs: Sequence[str] = ("image",)
    outputs: Sequence[str] = ("output",)
    typical_size: tuple[int, int] = (256, 256)
    white_level: float | None = None
    class_names: Sequence[str] = ()
    traceable: Callable[[Sequence[Tensor]], Prediction] | None = None


def predictor_of(task: Task, purpose: str, instead: str) -> Predictor:
    """Return the task's predictor. If it has none, refuse `purpose`, and suggest `instead`."""
    method = hook(task, "predictor")
    # An older task may have a method of this name that does something else.
    predictor = None if inspect.signature(method).parameters else method()
    if not isinstance(predictor, Predictor):
        raise UserError(
            f"{purpose} needs to know the inputs of {type(task).__name__}, and their pre- and "
            f"post-processing. Give it a method predictor() that returns an amp_zoo.Predictor. "
            f"{instead}"
        )
    return predictor
