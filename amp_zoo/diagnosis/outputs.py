"""Record a pass's outputs, which can be wrong without the loss ever showing it."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.trace import Trace
from amp_zoo.diagnosis.values import MASKED, norm, ratio
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import named_leaves, spaced_sample
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe.calls import Call
from amp_zoo.probe.writer import OUTPUT_SAMPLE

_INPUT_SAMPLE = 2048
_LARGE_IMAGE = 512  # pixels
LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclasses.dataclass(frozen=True)
class Output:
    """One tensor that an outermost module returned, or that `loss_fn` returned beside the loss."""

    shape: torch.Size
    sample: Tensor  # evenly spaced values
    is_finite: bool  # -inf counts as finite, as masks use it
    maker: Call | None

    @property
    def is_discrete(self) -> bool:
        return not self.sample.is_floating_point()

    def error_of(self, other: "Output") -> float:
        """Return the relative error of `other`, or for integers the fraction that differ."""
        if other.shape != self.shape:  # such as a list of boxes: compare as far as both go
            counts = self.shape.numel(), other.shape.numel()
            error = ratio(counts[0] - counts[1], max(counts))
            if self.shape[1:] == other.shape[1:] and max(counts) < OUTPUT_SAMPLE:
                error = max(error, self._head(min(counts)).error_of(other._head(min(counts))))
            return error
        if self.is_discrete or other.is_discrete:
            return ratio(int((self.sample != other.sample).sum()), len(self.sample))
        is_compared = self.sample.isfinite() & (self.sample > MASKED)
        exact = self.sample.where(is_compared, 0)
        error = ratio(norm(other.sample.where(is_compared, 0) - exact), norm(exact))
        return max(error, self._box_error(other))

    def _box_error(self, other: "Output") -> float:
        """Return 1 - IoU if these are boxes in a large image, where pixels are a tiny fraction."""
        if (
            self.shape[-1:] != (4,)
            or len(self.sample) != self.shape.numel()
            or len(self.sample) < 32
        ):
            return 0.0
        exact, boxes = self.sample.view(-1, 2, 2), other.sample.view(-1, 2, 2)
        if not ((exact[:, 1] > exact[:, 0] + 1).all() and exact.max() > _LARGE_IMAGE):
            return 0.0
        sides = exact[:, 1].minimum(boxes[:, 1]) - exact[:, 0].maximum(boxes[:, 0])
        overlap = sides.clamp(min=0).prod(1)
        areas = [(x[:, 1] - x[:, 0]).prod(1) for x in (exact, boxes)]
        return float(1 - (overlap / (sum(areas) - overlap)).nan_to_num().median())

    def _head(self, count: int) -> "Output":
        return dataclasses.replace(self, shape=torch.Size([count]), sample=self.sample[:count])


class OutputRecorder:
    """Fills `outputs` and `layer_inputs` while a pass runs.

    With `adds_outputs`, it takes each outermost module's output by itself.
    """

    def __init__(self, trace: Trace, adds_outputs: bool = True) -> None:
        self.outputs: dict[str, Output] = {}
        self.layer_inputs: dict[str, Tensor] = {}  # a sample of each layer's first input
        self.uncompared: list[str] = []  # such as Python numbers
        self.modes: set[bool] = set()  # `training` of the modules that ran
        self._trace = trace
        self._calls: Counter[str] = Counter()
        self._running: list[str] = []
        trace.before_module.append(self._see_input)
        if adds_outputs:
            trace.after_module.append(self._see_output)

    def add(self, name: str, value: Any) -> None:
        for path, tensor in named_leaves(name, value):
            if is_plain(tensor) and not tensor.is_complex():
                maker = self._trace.maker_of(tensor)
                # The handler sees this cast, so that a widened op gives its fp32 result.
                exact = tensor.detach().float() if tensor.is_floating_point() else tensor
                with torch_private.unobserved():
                    is_finite = not exact.is_floating_point() or bool((exact < math.inf).all())
                    sample = spaced_sample(exact, OUTPUT_SAMPLE)
                self.outputs[path] = Output(tensor.shape, sample, is_finite, maker)
            elif not isinstance(tensor, str | None):
                self.uncompared.append(path)

    def _see_input(self, name: str | None, module: nn.Module, args: Any) -> None:
        if name is None:
            return
        self._running.append(name)
        self.modes.add(module.training)
        is_new_layer = isinstance(module, LAYERS) and name not in self.layer_inputs
        if is_new_layer and args and is_plain(args[0]):
            with torch_private.unobserved():
                self.layer_inputs[name] = spaced_sample(args[0], _INPUT_SAMPLE).to(torch.float32)

    def _see_output(self, name: str | None, module: nn.Module, output: Any) -> None:
        if name is None:
            return
        self._running.pop()
        if not self._running and not torch_private.IN_BACKWARD:
            self._calls[name] += 1
            which = f" (call {self._calls[name]})" * (self._calls[name] > 1)
            self.add(f"{name or 'the model'}{which}'s output", output)
