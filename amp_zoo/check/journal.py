"""What is known of the watched run so far. The rules read it, and write their results into it."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from amp_zoo.check.report import Finding
from amp_zoo.diagnosis.source import Line

_FIRST_LOSSES = 2
_LONGEST_SEARCH = 40  # skipped steps at the start, while the loss scale comes down


class Journal:
    """The step count, the findings and the notes.

    Args:
        announce: Is given each finding and each early warning as it appears.
        period: The costlier measurements are made in one step of so many,
        first_steps: and in so many applied steps at the start.
    """

    def __init__(self, announce: Callable[[str], None], period: int, first_steps: int) -> None:
        self.step = 0  # the running one, from 0
        self.steps = self.skipped_steps = self.backward_passes = 0
        self.gradient_calls = 0  # the backward passes, and the other calls of autograd.grad
        self.findings: list[Finding] = []
        self.notes: dict[str, str] = {}
        self.checked: dict[str, str] = {}
        self.dtypes: dict[str, str] = {}
        self.half_flops_share: float | None = None
        self.keep_fp32: list[str] = []
        self.is_fixed = False
        self.learning_ended: str | None = None  # why, if it has
        self.uses_autocast = self.uses_scaler = False
        self.losses: list[float] = []  # the first few, and the latest two
        self.is_undiagnosed = False  # a step failed, and could not be examined
        self.not_finite_step: int | None = None  # the latest with a loss or output that was not
        self.explained_error: BaseException | None = None  # one that a finding accounts for
        self.failed_backward: tuple[Exception, Any] | None = None  # with its `Backward`
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unannounced: list[str] = []
        self._announce, self._period, self._first_steps = announce, period, first_steps

    @property
    def is_measured_step(self) -> bool:
        is_early = self.step - min(self.skipped_steps, _LONGEST_SEARCH) < self._first_steps
        return is_early or self.step % self._period == 0

    def add_loss(self, value: float) -> None:
        self.losses = [*self.losses[:_FIRST_LOSSES], *self.losses[_FIRST_LOSSES:][-1:], value]

    @property
    def had_diverged(self) -> bool:
        """Whether the loss before the latest was finite, and far above the first ones."""
        first = max((abs(x) for x in self.losses[:_FIRST_LOSSES] if math.isfinite(x)), default=0)
        return (
            len(self.losses) > _FIRST_LOSSES + 1 and 0 < 1000 * first < self.losses[-2] < math.inf
        )

    def find(
        self,
        kind: str,
        line: Line,
        detail: str,
        cure: str,
        module: str | None = None,
        step: int | None = None,
    ) -> None:
        """Add a finding, unless the same one is known. It replaces the note of that kind."""
        self.notes.pop(kind, None)
        location = str(line)
        if all((x.kind, x.location, x.module) != (kind, location, module) for x in self.findings):
            step = self.step if step is None else step
            self.findings.append(Finding(kind, location, module, step, detail, cure, line.source))
            self._unannounced.append(str(self.findings[-1]))

    def announce(self) -> None:
        """Pass on what is new. A replay hides warnings, so this waits until it is over."""
        while self._unannounced:
            self._announce(self._unannounced.pop(0))

    def has_found(self, *kinds: str) -> bool:
        return any(x.kind in kinds for x in self.findings)

    def withdraw(self, kind: str) -> None:
        """Take back the findings of a kind, for one that tells their cause better."""
        self.findings = [x for x in self.findings if x.kind != kind]

    def note(self, key: str, text: str) -> None:
        """Add a note, in place of an earlier one with that key."""
        if not self.has_found(key):
            self.notes[key] = text

    def warn(self, text: str) -> None:
        """Announce an early warning, and keep it as a note."""
        self.notes[text] = text = f"Early warning at step {self.step}: {text}"
        self._unannounced.append(text)
