"""What is under diagnosis: something that can run one pass, in any precision, as often as asked."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from amp_zoo.diagnosis.budget import Budget, OutOfTime
from amp_zoo.diagnosis.noise import Noise
from amp_zoo.diagnosis.outputs import Output, OutputRecorder
from amp_zoo.diagnosis.own_autocast import OwnAutocast
from amp_zoo.diagnosis.survey import Survey
from amp_zoo.diagnosis.trace import Handler, MeasurementError, Trace
from amp_zoo.probe.calls import Call
from amp_zoo.probe.frames import error_text
from amp_zoo.probe.mode import SwitchedMode


@dataclasses.dataclass
class Outcome:
    """What one pass gave."""

    trace: Trace
    scale: float = 1.0
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    loss_dtypes: dict[str, torch.dtype] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # times `scale`
    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    uncompared: list[str] = dataclasses.field(default_factory=list)  # outputs that are no tensors
    layer_inputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    modes: set[bool] = dataclasses.field(default_factory=set)  # `training` of the modules that ran
    makers: dict[str, Call | None] = dataclasses.field(default_factory=dict)  # of losses, gradients
    error: Exception | None = None

    def take_outputs_from(self, recorder: OutputRecorder) -> None:
        self.outputs, self.layer_inputs = recorder.outputs, recorder.layer_inputs
        self.uncompared, self.modes = recorder.uncompared, recorder.modes

    def add_loss(self, name: str, term: Tensor, dtype: torch.dtype) -> None:
        """Record one term, given as an fp32 scalar."""
        self.losses[name] = self.losses.get(name, 0.0) + (value := term.item())
        self.loss_dtypes[name] = dtype
        if name not in self.makers or not math.isfinite(value):
            self.makers[name] = self.trace.maker_of(term)


class Subject(abc.ABC):
    """A `ModelSubject` calls a model and its loss. A `Playback` runs ops that were recorded.

    Args:
        modules: Those that findings can name.
        device: Where the passes run.
        budget: Counts the passes.
        users_set: For a user's own loop, the fp32 set that it already has. None for a task.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        budget: Budget,
        users_set: Sequence[str] | None,
    ) -> None:
        self.modules, self.device, self.budget, self.users_set = modules, device, budget, users_set
        self.own_autocast = OwnAutocast(device.type)
        self.foreign_modules: set[str] = (
            set()
        )  # modules with weights that ran, but were not handed over
        self.is_evaluating = False  # its passes have no backward, and compare outputs
        self.sets_eval_mode = False
        self.judges_each_weight = True  # not only the whole gradient
        self.is_suspect = False  # a value inside is wholly wrong, so small errors of outputs count

    @abc.abstractmethod
    def run(
        self,
        handler: Handler | None,
        dtype: torch.dtype | None = None,
        keep: Sequence[str] = (),
        scale: float = 1.0,
        prepare: Callable[[Trace], None] = lambda trace: None,
        noise: Noise | None = None,
    ) -> Outcome:
        """Run one pass. An exception that the model raises ends up in `Outcome.error`.

        Args:
            handler: Runs each op. With None the pass is plain: the ops run as they are.
            dtype: Of autocast. With None the pass is in fp32, also in the user's own blocks.
            keep: Patterns to add to the fp32 set.
            scale: The loss scale.
            prepare: Adds observers to the trace.
            noise: Disturbs the weights for this pass.
        """

    def name_of(self, foreign_module: nn.Module) -> str:
        return type(foreign_module).__name__

    def survey(self, dtype: torch.dtype) -> Survey:
        """Return what fills the table of modules. The default leaves it empty."""
        return Survey({}, dtype)

    @contextlib.contextmanager
    def _one_pass(self, trace: Trace) -> Iterator[None]:
        """Count a pass, and hide it from `amp_zoo.watch`, for which it would look like training."""
        self.budget.start_pass()
        SwitchedMode.diagnoses += 1
        try:
            yield
        finally:
            SwitchedMode.diagnoses -= 1
        # Our own errors are raised here, as the model or TorchScript may have caught them.
        if isinstance(trace.own_error, OutOfTime | torch.OutOfMemoryError | MemoryError):
            raise trace.own_error
        if trace.own_error:
            raise MeasurementError(error_text(trace.own_error)) from trace.own_error
