"""The types that a `Task`'s hooks take and return."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

Prediction = Tensor | dict[str, Tensor]
# Scalar loss terms by name, each already weighted. The engine logs each, and minimises their sum.
Losses = Mapping[str, Tensor]


class Samples(Protocol):
    """A map-style data set, such as a `torch.utils.data.Dataset`, a list or a tensor.

    The engine seeds torch, NumPy and `random` before it loads each sample, so random augmentation
    is reproducible. If the data set has `groups`, an integer for each sample, then each training
    batch comes from one group, as for images of like aspect ratio. If validation data has a
    `cost`, each sample's size in training samples, then `trainer.eval_every=null` allows for it.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Infer(Protocol):
    """Runs a task for inference: in eval mode, in the run's precision, and without gradients."""

    def __call__(self, batch: Any, function: Callable[[Any], Any] | None = None, /) -> Any:
        """Apply the task's `forward`, or `function`, to a batch on the CPU.

        The result comes back on the CPU, in fp32.
        """

    def over(
        self,
        samples: Samples,
        function: Callable[[Any], Any],
        batch_size: int = 1,
        shuffle: bool = False,
    ) -> Iterator[Any]:
        """Apply `function` to each batch of `samples`, while workers load the next ones.

        The results are in fp32 and stay on the device, so the host need not wait for any.
        """


@dataclasses.dataclass(frozen=True)
class Part:
    """The losses of one backward pass, in a step that has several.

    `Task.losses` yields parts. Each is back-propagated, and its graph freed, before the next is
    computed. The optimisers step once, after the last.

    Args:
        losses: A scalar loss, or named ones.
        parameters: The only parameters that get gradients from it. None is all that it depends on.

    Example:
        def losses(self, batch, progress):
            fake = self.generator(batch["noise"])
            yield Part({"fool": -self.critic(fake).mean()}, self.generator.parameters())
            gap = self.critic(fake.detach()).mean() - self.critic(batch["real"]).mean()
            yield Part({"critic": gap}, self.critic.parameters())
    """

    losses: Losses | Tensor
    parameters: Iterable[nn.Parameter] | None = None


Parts = Iterator[Part]


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far training has come. Steps count from 0, and skipped ones count too.

    Attributes:
        step: The number of this step in the whole run.
        stage: The name of its stage.
        stage_step: Its number within that stage.
        stage_steps: How many steps that stage has.
    """

    step: int
    stage: str
    stage_step: int
    stage_steps: int

    @property
    def fraction(self) -> float:
        """The fraction of this stage that is done, from 0 to just under 1."""
        return self.stage_step / self.stage_steps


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
        keypoint_names: The name of each keypoint, in the order of the result.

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
    keypoint_names: Sequence[str] = ()
