"""Disturb an fp32 pass about as much as the rounding that all AMP has."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.trace import Trace
from amp_zoo.precision.tensors import is_dense, tensors_in
from amp_zoo.precision.torch_private import unobserved
from amp_zoo.probe.calls import Call

T = TypeVar("T")

_ROUNDING = 0.25  # the RMS of a rounding error, in epsilons
_PERIOD = 65537  # random numbers repeat after this many, as new ones for each weight would be slow
_LARGE_INPUT_ERROR, _JUMP = 0.05, 10  # an input this far off, and this many times those before it
_CHEAP = 0.1  # of the FLOPs


class Noise:
    """Multiplies the layers' weights by random factors near 1, and optionally their gradients.

    The layers that are named in `spared` stay exact.
    """

    def __init__(self, dtype: torch.dtype, seed: int, in_gradients: bool, spared: list[str]):
        self.in_gradients, self.spared = in_gradients, spared
        generator = torch.Generator().manual_seed(seed)
        normal = torch.randn(_PERIOD, generator=generator, device="cpu")
        self._factors = 1 + _ROUNDING * torch.finfo(dtype).eps * normal
        self._used = 0

    def apply(self, model: nn.Module, trace: Trace) -> None:
        """Change a model for one pass. The subject's snapshot undoes that."""
        layers = map(model.get_submodule, self.spared)
        exact = {x for layer in layers for x in layer.parameters(recurse=False)}
        for weight in _multiplied_weights(model):
            if weight not in exact:
                weight.data = self.disturbed(weight.data)
        if self.in_gradients:
            trace.after_module.append(self._disturb_gradients)

    def disturbed(self, tensor: Tensor) -> Tensor:
        with unobserved():
            count = tensor.numel()
            factors = self._factors.roll(-self._used)[:count].to(tensor)
            self._used = (self._used + count) % _PERIOD
            repeated = factors.repeat(-(-count // _PERIOD))[:count].view(tensor.shape)
            return repeated.mul_(tensor) if tensor.is_contiguous() else tensor * repeated

    def _disturb_gradients(self, name: str | None, module: nn.Module, output: Any) -> None:
        if next(module.parameters(recurse=False), None) is None:
            return
        for x in tensors_in(output):
            if x.grad_fn is not None and is_dense(x):
                x.register_hook(lambda grad: None if grad is None else self.disturbed(grad))


def amplified_layers(trace: Trace, input_errors: Mapping[str, float]) -> list[str]:
    """Return a few cheap layers whose rounding is blown up at once, as by a sine encoding.

    Their noise is not the price of AMP, since keeping them in fp32 costs next to nothing.
    `input_errors` has the error of each layer's input, in the order in which the layers ran.
    """
    victim = next((name for name, x in input_errors.items() if x > _LARGE_INPUT_ERROR), None)
    start = next((x for x in trace.calls if x.flops and x.module == victim), None)
    if victim is None or start is None:
        return []
    upstream_layers = {x.module for x in _ancestors(start) if x.flops}
    layers = [name for name in input_errors if name in upstream_layers]
    flops: Counter[str | None] = Counter()
    for call in trace.calls:
        flops[call.module] += call.flops
    is_cheap = sum(flops[name] for name in layers) <= _CHEAP * flops.total()
    is_sudden = all(_JUMP * input_errors[name] < input_errors[victim] for name in layers)
    return layers if is_cheap and is_sudden else []


def _ancestors(start: Call) -> set[Call]:
    found: set[Call] = set()
    waiting = start.makers()
    while waiting:
        if (call := waiting.pop()) not in found:
            found.add(call)
            waiting += call.makers()
    return found


def _multiplied_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights that any AMP rounds. If others are rounded by mistake, that must show."""
    matrices = [x for x in model.parameters() if x.dim() > 1 and x.is_floating_point()]
    layers = (module for module in model.modules() if isinstance(module, LAYERS))
    in_layers = {x for module in layers for x in module.parameters()}
    return rounded_by_any_amp(matrices, [x for x in matrices if x in in_layers], Tensor.numel)


def rounded_by_any_amp(matrices: list[T], in_layers: list[T], size: Callable[[T], int]) -> list[T]:
    """Return the matrices of torch's own layers, or all if the model mostly has its own layers."""
    return in_layers if 2 * sum(map(size, in_layers)) > sum(map(size, matrices)) else matrices
