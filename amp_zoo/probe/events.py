"""What happens in a training loop, and `Listener`, which is told of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_zoo.precision.tensors import stored_values
from amp_zoo.precision.torch_private.ops import OpFacts
from amp_zoo.precision.torch_private.watching import local_values
from amp_zoo.probe.frames import Line
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.tape import OuterCall

_SAMPLED_GRADIENTS = 3


@dataclasses.dataclass(eq=False)
class Forward:
    """One call of an outermost module.

    Attributes:
        signature: Its class, its number of weight tensors and a hash of its layers' classes and
            shapes, which tell one model from another.
        is_half: Whether it ran under autocast, or has half weights, inputs or outputs.
        has_graph: Whether an output needs a gradient.
        outputs: By name. They are there only during `after_forward`.
        recording: Returns its ops, if it was recorded.
        mended: Values that a listener wants the script to get in the place of some outputs.
    """

    module: nn.Module
    call: OuterCall
    signature: tuple[str, int, int]
    inputs: list[Tensor]
    grad_enabled: bool
    has_half_weights: bool
    is_half: bool = False
    has_graph: bool = False
    is_recorded: bool = False
    blocks_entered: int = 0
    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    recording: Callable[[], Recording] | None = None
    mended: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.call.name or self.signature[0]

    @property
    def has_weights(self) -> bool:
        return self.signature[1] > 0

    def end(self) -> None:
        """Let go of all that would keep the model, or a graph, alive."""
        del self.module
        self.outputs, self.mended, self.recording = {}, {}, None
        inputs = () if self.is_recorded else self.inputs
        self.inputs = [torch.empty_like(x, device="meta") if x.grad_fn else x for x in inputs]


@dataclasses.dataclass(eq=False)
class Backward:
    """One call of `backward()`.

    Attributes:
        kind: What tells a script's different passes apart, such as a generator's and a critic's.
        value: The loss, as far as `scale` can be taken out of it.
        is_finite: Whether the loss was finite before it was scaled.
        scalings: How often `GradScaler.scale` was applied, for each term of the loss.
        scale: The loss scale, or 1 if no term was scaled.
        factors: In a measured step, the numbers that the script has multiplied the loss by.
        autocast: The dtype of the autocast block that it was called in, if any.
        leaves: The tensors whose `.grad` it writes. None in a step that is not measured.
        forwards: The calls of outermost modules since the backward pass before.
        has_scaled_gradients_inside: Whether `autograd.grad` of a scaled output came before it.
        recorded_loss: The sum of the losses that are marked on the tape.
        recording: Returns its ops and those of its forward pass, if they were recorded.
    """

    line: Line
    kind: Any
    value: float
    is_finite: bool
    scalings: set[int]
    scale: float
    factors: list[float]
    autocast: torch.dtype | None
    leaves: list[Tensor] | None
    forwards: list[Forward]
    has_scaled_gradients_inside: bool
    recording: Callable[[], Recording] | None = None
    recorded_loss: float | None = None

    def end(self) -> None:
        """Let go of the batch and the weights."""
        self.forwards, self.recording, self.leaves = [], None, None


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
            gradients = sorted(gradients[:12], key=Tensor.numel)[:_SAMPLED_GRADIENTS]
        return math.isfinite(total_norm(gradients))


@dataclasses.dataclass(frozen=True)
class ScalerError:
    """A GradScaler's `method` has raised, and this was its state before.

    Attributes:
        optimizer: None for `update`.
        stage: How far that optimiser was since the last update: "ready", "unscaled" or "stepped".
    """

    error: Exception
    method: str
    scaler: GradScaler
    optimizer: Optimizer | None
    stage: str
    has_closure: bool = False


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (x for group in optimizer.param_groups for x in group["params"])


def total_norm(tensors: Iterable[Tensor]) -> float:
    """Return the Euclidean norm of all their values on this rank. It waits for the device once."""
    norms = [norm_of(x) for x in tensors]
    return math.hypot(*torch.stack([x.to(norms[0].device) for x in norms]).tolist()) if norms else 0


def norm_of(tensor: Tensor) -> Tensor:
    values = stored_values(local_values(tensor).detach())
    is_half = values.element_size() < 4
    return torch.linalg.vector_norm(values, dtype=torch.float32 if is_half else None).float()


class Audience(Protocol):
    """Takes the probe's events, and hands them to its listeners."""

    @property
    def is_listening(self) -> bool:
        """Whether a call is the script's: not a listener's, a diagnosis's or a loader worker's."""

    def emit(self, event: str, *args: Any) -> None:
        """Call the method of that name on each listener."""

    def before_op(self, op: Any, facts: OpFacts, args: Any, kwargs: Any) -> list[Any]:
        """Tell the listeners of an op, and return what they want to have called with its result."""


class Listener:
    """The events. Override those that you need. Nothing that a listener computes is recorded."""

    # The forward pass
    def on_autocast(self, line: Line) -> Any:
        """An outermost autocast block has been entered, whether enabled or not."""

    def on_autocast_disabled(self, line: Line) -> Any:
        """In the first step, the user's code has switched autocast off inside an enabled block."""

    def before_forward(self, forward: Forward) -> Any: ...

    def after_forward(self, forward: Forward) -> Any: ...

    def on_read(self, tensor: Tensor) -> Any:
        """Outside any module, the script looks at recorded values that half has touched."""

    def before_op(self, op: Any, facts: OpFacts, args: Any, kwargs: Any) -> Any:
        """An op is called outside any module. Return what to call with its result, or None.

        It is called for most ops of the loop, so it must be quick.
        """

    # The backward pass
    def before_backward(self, backward: Backward) -> Any: ...

    def after_backward(self, backward: Backward) -> Any: ...

    def on_scaled_gradients(self, gradients: Sequence[Tensor], scale: float, line: Line) -> Any:
        """`autograd.grad` has given the gradients of a scaled output, as for a penalty."""

    # The scaler
    def on_scaler_built(self, scaler: GradScaler, line: Line) -> Any: ...

    def on_scale_read(self) -> Any:
        """The script has called `get_scale()`."""

    def before_unscale(self, scaler: GradScaler, optimizer: Optimizer, line: Line) -> Any:
        """The gradients are about to be unscaled, by `unscale_` or by the scaler's `step`."""

    def on_scaler_update(self, scaler: GradScaler, line: Line) -> Any: ...

    def on_scaler_error(self, failure: ScalerError) -> Any: ...

    # The optimiser
    def on_optimizer_built(self, optimizer: Optimizer, line: Line) -> Any: ...

    def before_update(self, update: Update) -> Any:
        """An optimiser is about to change the weights."""

    def after_update(self, update: Update) -> Any: ...

    def after_step(self, update: Update) -> Any:
        """An optimiser's step is over, whether it was applied or skipped."""

    def before_next_step(self) -> Any:
        """A step is over, also one without an optimiser, and recording has stopped."""

    def on_scheduler_step(self, scheduler: Any, line: Line) -> Any: ...

    # The rest
    def on_cast(self, module: nn.Module, line: Line) -> Any:
        """A module's own weights have been cast to half, or made so."""

    def on_saved(self, owner: Optimizer | GradScaler, line: Line) -> Any:
        """Its `state_dict()` has been asked for."""

    def on_loaded(self, owner: Optimizer | GradScaler, line: Line) -> Any:
        """Its `load_state_dict()` has been called."""

    def on_memory_read(self, line: Line) -> Any:
        """The script has asked how much of the device's memory it uses."""

    def on_wait(self, seconds: float) -> Any:
        """The script has waited that long for a DataLoader's batch."""

    def on_probe_error(self, error: Exception) -> Any:
        """The probe's own code has failed on an op, and has emptied the tape."""

    def on_error(self, error: BaseException) -> Any:
        """The script has ended with an exception, or has exited with a failure."""

    def on_end(self) -> Any: ...
