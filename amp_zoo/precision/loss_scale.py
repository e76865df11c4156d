"""The loss scale of fp16 training, and the only code that touches torch's GradScaler.

In fp16, gradients below 3e-8 become 0. So the loss is multiplied by a large scale before
`backward()`, and the gradients are divided by it before the update. If they overflow, the step is
skipped and the scale is halved. After many good steps in a row it is doubled.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# GradScaler has no floor. Left alone it halves the scale to 0, and then the weights turn NaN.
SCALE_FLOOR = 2.0**-14


class LossScale:
    """A dynamic loss scale. If it is not `enabled`, as in fp32 and bf16, it stays at 1."""

    def __init__(
        self,
        device: torch.device,
        enabled: bool,
        initial: float = 65536.0,
        growth_interval: int = 2000,
    ) -> None:
        self._initial, self._growth_interval = initial, growth_interval
        self._one = torch.ones((), device=device)
        self._scaler = torch.amp.GradScaler(
            device.type, init_scale=initial, growth_interval=growth_interval, enabled=enabled
        )

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a loss by the scale. Do so for each backward pass of a step."""
        return self._scaler.scale(loss)

    def current(self) -> Tensor:
        """Return the scale as a tensor. GradScaler's `get_scale()` would wait for the device."""
        return self.scale(self._one)

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        """Divide the gradients by the scale, in place. Call it once, after the last backward."""
        self.current()  # GradScaler makes its state on first use, and no loss may have needed it
        for optimizer in optimizers:
            self._scaler.unscale_(optimizer)

    def update(self) -> None:
        """End a step: halve the scale if `unscale` met an inf or a NaN, or else let it grow."""
        self._scaler.update()

    def hold(self, scale: float) -> None:
        """End a step without adapting the scale. `scale` is the one that the step began with."""
        self._scaler.update(new_scale=scale)

    def restart(self) -> None:
        """Go back to the initial scale, once the cause that drove the scale down is repaired."""
        self._scaler.update(new_scale=self._initial)

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a stored scale. It is empty if the run had another precision."""
        if state:
            self._scaler.load_state_dict(state | {"growth_interval": self._growth_interval})
