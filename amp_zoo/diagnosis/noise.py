"""Disturb an fp32 pass about as much as the rounding that all AMP has."""

from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.outputs import LAYERS
from amp_zoo.diagnosis.trace import Trace, is_dense
from amp_zoo.precision.tensors import tensors_in
from amp_zoo.precision.torch_private import unobserved

_ROUNDING = 0.25  # the RMS of a rounding error, in epsilons
_PERIOD = 65537  # random numbers repeat after this many, as new ones for each weight would be slow


class Noise:
    """Multiplies the layers' weights by random factors near 1, and optionally their gradients."""

    def __init__(self, dtype: torch.dtype, seed: int, in_gradients: bool) -> None:
        self._in_gradients = in_gradients
        generator = torch.Generator().manual_seed(seed)
        normal = torch.randn(_PERIOD, generator=generator, device="cpu")
        self._factors = 1 + _ROUNDING * torch.finfo(dtype).eps * normal
        self._used = 0

    def apply(self, model: nn.Module, trace: Trace) -> None:
        """Change the model for one pass. The subject's snapshot undoes that."""
        for weight in _multiplied_weights(model):
            weight.data = self._disturbed(weight.data)
        if self._in_gradients:
            trace.after_module.append(self._disturb_gradients)

    def _disturbed(self, tensor: Tensor) -> Tensor:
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
                x.register_hook(lambda grad: None if grad is None else self._disturbed(grad))


def _multiplied_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights that any AMP rounds. If others are rounded by mistake, that must show."""
    matrices = [x for x in model.parameters() if x.dim() > 1 and x.is_floating_point()]
    layers = (module for module in model.modules() if isinstance(module, LAYERS))
    in_layers = {x for module in layers for x in module.parameters()}
    known = [x for x in matrices if x in in_layers]
    is_most = 2 * sum(map(Tensor.numel, known)) > sum(map(Tensor.numel, matrices))
    return known if is_most else matrices
