"""`precision=fp32_nudged`: move the starting weights by one rounding error.

Training amplifies any small change, so two fp32 runs that start this close can end far apart.
Their gap is the yardstick for the gap between AMP and fp32.
"""

import torch

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.support.seeding import derive_seed

_ROUNDING_ERROR = torch.finfo(torch.float16).eps / 2  # the largest, relative to the value


class Nudge(Callback):
    """Multiplies each weight by a random factor within 1 ± 2⁻¹¹, when a new run starts.

    That is after pretrained weights are loaded, and after `initial_weights_sha256` is taken, so
    that hash still proves which fp32 run is its twin. Frozen weights move too, as autocast
    rounds those as well.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @torch.no_grad()
    def on_start(self, run: Run) -> None:
        if run.is_resumed:
            return
        # Its own, and on the CPU: all ranks and devices get the same, and no other draw changes.
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "nudge"))
        for weight in run.task.parameters():
            if weight.is_floating_point():
                factor = torch.empty(weight.shape, device="cpu")
                factor.uniform_(1 - _ROUNDING_ERROR, 1 + _ROUNDING_ERROR, generator=generator)
                weight.mul_(factor.to(weight.device))
