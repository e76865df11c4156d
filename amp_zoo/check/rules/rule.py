"""What a rule is, and what it can see."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch.optim import Optimizer

from amp_zoo.check.examiner import Examiner
from amp_zoo.check.record import Covered, Record
from amp_zoo.precision.stalling import StepHistory
from amp_zoo.probe.events import Backward, Listener
from amp_zoo.probe.recorder import Recorder
from amp_zoo.probe.steps import Loop

# After one of these the weights are wrecked, and whatever overflows next is only its effect.
WRECKING_KINDS = (
    *("optimizer_step_bypasses_scaler", "optimizer_stepped_twice", "half_optimizer_state"),
    *("penalty_on_scaled_gradients", "loss_scaled_twice"),
)


class Kind(NamedTuple):
    """One row of the table in docs/check.md."""

    fault: str
    evidence: str  # it is a finding if ...


@dataclasses.dataclass
class Context:
    """What all rules share.

    Attributes:
        record: The results so far. Rules only read it.
        passes: The latest backward passes of the running step.
        rules: Each rule, by its class.
    """

    loop: Loop
    recorder: Recorder
    record: Record
    examiner: Examiner
    passes: Sequence[Backward]
    rules: dict[type, Any] = dataclasses.field(default_factory=dict)
    histories: weakref.WeakKeyDictionary[Optimizer, StepHistory] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


class Rule(Listener):
    """Looks for one family of faults, whose kinds it declares in `kinds`.

    Each event that it overrides may yield the results of `record.py`. An error in a rule never
    reaches the script, and leaves a gap.
    """

    kinds: ClassVar[dict[str, Kind]] = {}
    needs_a_recording: ClassVar[bool] = False  # so it is spared the passes that have none

    def __init__(self, context: Context) -> None:
        self.context, self.loop, self.recorder = context, context.loop, context.recorder
        self.record, self.examiner = context.record, context.examiner
        self.names = context.recorder.names

    def covered(self, text: str) -> Covered:
        return Covered(type(self).__name__, text)
