"""What is needed at each call of an outermost module, and would be slow to find each time."""

import dataclasses
from typing import Self

from torch import nn

from amp_zoo.precision.tensors import HALF_DTYPES


@dataclasses.dataclass(frozen=True)
class ModuleFacts:
    device_type: str | None  # None if it has no weights
    signature: tuple[str, int, int]
    has_half_weights: bool
    has_half_buffers: bool  # which may be averages that its forward updates

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        weights = list(module.parameters())
        shapes = [x.shape for x in weights if not nn.parameter.is_lazy(x)]
        layers = hash((*(type(x).__name__ for x in module.modules()), *shapes))
        return cls(
            weights[0].device.type if weights and not weights[0].is_meta else None,
            (type(module).__name__, len(weights), layers),
            any(x.dtype in HALF_DTYPES for x in weights),
            any(x.dtype in HALF_DTYPES for x in module.buffers()),
        )
