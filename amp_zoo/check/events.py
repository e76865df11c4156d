"""What happens in a training loop, and `Rule`, which is told of it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.check.journal import Journal
from amp_zoo.check.names import ModuleNames
from amp_zoo.check.replay.examination import Root
from amp_zoo.check.replay.recorder import Forward, Recorder
from amp_zoo.check.replay.tape import Slot
from amp_zoo.diagnosis.source import Line
from amp_zoo.precision.tensors import stored_values

_WITNESSES = 3


@dataclasses.dataclass(eq=False)
class Backward:
    """One call of `backward()`.

    Attributes:
        roots: What it began with, on the tape.
        value: The loss, as far as `scale` can be taken out of it.
        is_finite: Whether the loss was finite before it was scaled.
        scalings: How often `GradScaler.scale` was applied, for each term of the loss.
        scale: The loss scale, or 1 if no term was scaled.
        autocast: The dtype of the autocast block that it was called in, if any.
        leaves: The tensors whose `.grad` it writes. None in a step that is not measured.
    """

    line: Line
    roots: list[Root]
    value: float
    is_finite: bool
    scalings: set[int]
    scale: float
    autocast: torch.dtype | None
    leaves: list[Tensor] | None


@dataclasses.dataclass(eq=False)
class Update:
    """One step of one optimiser. `scaler` is None unless the step goes through a working one."""

    optimizer: Optimizer
    line: Line
    scaler: GradScaler | None
    scale: float = 1.0
    is_skipped: bool = False
    checks_all_gradients: bool = True

    @functools.cached_property
    def has_finite_gradients(self) -> bool:
        """Whether the gradients are finite. Ask before the update, which may clear them."""
        gradients = [x.grad for x in parameters_of(self.optimizer) if x.grad is not None]
        if not self.checks_all_gradients:
            # A NaN spreads towards the first layers, so a few small tensors mostly show it.
            gradients = sorted(gradients[:12], key=Tensor.numel)[:_WITNESSES]
        return math.isfinite(total_norm(gradients))


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (x for group in optimizer.param_groups for x in group["params"])


def total_norm(tensors: Iterable[Tensor]) -> float:
    """Return the Euclidean norm of all their values. It waits for the device once."""
    norms = [norm_of(x) for x in tensors]
    return math.hypot(*torch.stack([x.to(norms[0].device) for x in norms]).tolist()) if norms else 0


def norm_of(tensor: Tensor) -> Tensor:
    values = stored_values(tensor.detach())
    is_half = values.element_size() < 4
    return torch.linalg.vector_norm(values, dtype=torch.float32 if is_half else None).float()


class Rule:
    """Looks for one family of faults. Override the events that it needs.

    Nothing that a rule computes is recorded, and an error in one never reaches the script.
    """

    def __init__(self, journal: Journal, names: ModuleNames, recorder: Recorder) -> None:
        self.journal, self.names, self.recorder = journal, names, recorder

    # The forward pass
    def on_autocast(self, line: Line) -> None:
        """An outermost autocast block has been entered, whether enabled or not."""

    def on_autocast_disabled(self, line: Line) -> None:
        """In the first step, a disabled block has been entered inside an enabled one."""

    def before_forward(self, forward: Forward) -> None: ...

    def after_forward(self, forward: Forward) -> None: ...

    def on_read(self, tensor: Tensor, slot: Slot) -> None:
        """The script has looked at a scalar on the tape, as with `item()` or `isfinite()`."""

    def before_op(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A function of torch is called outside any module. Return what to call with its result.

        It is called for most ops of the loop, so it must be quick.
        """

    # The backward pass
    def before_backward(self, backward: Backward) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    # The scaler
    def on_scaler_built(self, scaler: GradScaler, line: Line) -> None: ...

    def on_scale_read(self) -> None:
        """The script has called `get_scale()`."""

    def before_unscale(self, scaler: GradScaler, optimizer: Optimizer, line: Line) -> None:
        """The gradients are about to be unscaled, by `unscale_` or by the scaler's `step`."""

    def on_scaler_update(self, scaler: GradScaler, line: Line) -> None: ...

    def on_scaler_error(self, error: Exception, scaler: GradScaler, optimizer: Any) -> None:
        """One of the scaler's methods has raised. `optimizer` is None if that was `update`."""

    # The optimiser
    def before_update(self, update: Update) -> None:
        """An optimiser is about to change the weights."""

    def after_update(self, update: Update) -> None: ...

    def after_step(self, update: Update) -> None:
        """An optimiser's step is over, whether it was applied or skipped."""

    def on_scheduler_step(self, scheduler: Any, line: Line) -> None: ...

    # The rest
    def on_cast(self, module: nn.Module, line: Line) -> None:
        """A module's own weights have been cast to half."""

    def on_saved(self, owner: Optimizer | GradScaler, line: Line) -> None:
        """Its `state_dict()` has been asked for."""

    def on_loaded(self, owner: Optimizer | GradScaler, line: Line) -> None:
        """Its `load_state_dict()` has been called."""

    def on_wait(self, seconds: float) -> None:
        """The script has waited that long for a DataLoader's batch."""

    def on_error(self, error: BaseException) -> None:
        """The script has ended with an exception, or has exited with a failure."""

    def on_end(self) -> None: ...
