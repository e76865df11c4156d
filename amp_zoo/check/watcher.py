"""`amp_zoo.watch`: check a training loop from inside its own process."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch

from amp_zoo.check.callers import users_line
from amp_zoo.check.dispatch import Dispatcher
from amp_zoo.check.fake_cuda import fake_cuda
from amp_zoo.check.journal import Journal
from amp_zoo.check.report import Report
from amp_zoo.check.rules.averages import Averages
from amp_zoo.check.rules.batch_norm import SpoiledBuffers
from amp_zoo.check.rules.diagnoser import Diagnoser
from amp_zoo.check.rules.forward_passes import ForwardPasses
from amp_zoo.check.rules.gradient_range import GradientRange
from amp_zoo.check.rules.half_flops import HalfFlops
from amp_zoo.check.rules.half_weights import HalfWeights
from amp_zoo.check.rules.penalty import Penalty
from amp_zoo.check.rules.resuming import Resuming
from amp_zoo.check.rules.scaler_errors import ScalerErrors
from amp_zoo.check.rules.scaling import Scaling
from amp_zoo.check.rules.schedule import Schedule
from amp_zoo.check.rules.speed import Speed
from amp_zoo.check.rules.stale_casts import StaleCasts
from amp_zoo.check.rules.training_passes import TrainingPasses
from amp_zoo.check.rules.trends import EarlyWarnings, EndOfLearning
from amp_zoo.check.steps import Limits, StepCounter
from amp_zoo.check.taps import Taps
from amp_zoo.diagnosis.source import causes_of
from amp_zoo.diagnosis.subject import error_text
from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation

# The steps between two costlier measurements. Primes, so as to meet a script's own periods.
_THOROUGH_PERIOD, _LIGHT_PERIOD = 5, 53


def watch(*, fix: bool = False, emulate: bool = False) -> "Watcher":
    """Check the training that runs inside a `with` block for faults of mixed precision.

    It makes the checks of `python -m amp_zoo.check`, and warns as each fault appears. It changes
    no result, never stops training, and leaves torch as it found it. The first step is diagnosed,
    which takes about ten more passes.

    Args:
        fix: Whether to put each checked fp32 set in force, until the block ends.
        emulate: Whether code that asks for CUDA runs on the CPU, under CUDA's autocast rules.

    Example:
        with amp_zoo.watch() as watcher:
            train()
        print(watcher.report)
    """
    if emulate and torch.cuda.is_available():
        raise UserError("emulate=True is for a machine with no GPU. Leave it out, or hide the GPU.")
    return Watcher(_warn, fix, emulate, is_thorough=False)


class Watcher:
    """The context manager that `watch` returns. Its `report` can be read at any time."""

    _open: "Watcher | None" = None

    def __init__(
        self,
        announce: Callable[[str], None],
        fix: bool,
        emulate: bool,
        is_thorough: bool,
        limits: Limits | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        period = _THOROUGH_PERIOD if is_thorough else _LIGHT_PERIOD
        self._journal = Journal(announce, period, first_steps=12 if is_thorough else 4)
        self._dispatcher = dispatcher = Dispatcher(self._journal)
        self._diagnoser = Diagnoser(self._journal, dispatcher.names, fix)
        self._taps = Taps(dispatcher, StepCounter(self._journal, limits), is_thorough)
        self._emulate, self._is_emulated = emulate, emulate
        self._undo = contextlib.ExitStack()
        self._error: str | None = None  # one of the script's that no finding accounts for
        self._final: Report | None = None
        self._add_rules(period)
        self._dispatcher.on_progress = on_progress

    def _add_rules(self, period: int) -> None:
        dispatcher = self._dispatcher
        context = self._journal, dispatcher.names, dispatcher.recorder
        flops, ranges = HalfFlops(*context), GradientRange(*context)
        plain = (
            Scaling,
            ScalerErrors,
            StaleCasts,
            Schedule,
            Resuming,
            HalfWeights,
            Averages,
        )
        for rule in (
            *(rule_class(*context) for rule_class in plain),
            Penalty(*context, diagnoser=self._diagnoser),
            TrainingPasses(*context, diagnoser=self._diagnoser, flops=flops, ranges=ranges),
            ForwardPasses(*context, diagnoser=self._diagnoser),
            *(ranges, flops, SpoiledBuffers(*context), Speed(*context)),
            *(EarlyWarnings(*context, period=period), EndOfLearning(*context)),
        ):
            dispatcher.add(rule)

    def __enter__(self) -> Self:
        if self._final is not None or Watcher._open is self:
            raise UserError("A watcher runs once. Call amp_zoo.watch() again for another.")
        if Watcher._open is not None:  # as when `check` runs a script that watches itself
            self._journal = Watcher._open._journal
            return self
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, Watcher, "_open", None)
            Watcher._open = self
            if self._emulate:
                undo.enter_context(fake_cuda())
            for patch in self._taps.patches():
                undo.enter_context(patch)
            undo.callback(self._diagnoser.remove_fixes)
            undo.callback(self._dispatcher.recorder.stop)
            self._dispatcher.recorder.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if Watcher._open is self:
            with self._undo:
                self.finish(error)
            # The rules and the tape hold modules and batches.
            del self._dispatcher, self._taps, self._diagnoser
            self._journal.failed_backward = self._journal.explained_error = None

    def finish(self, error: BaseException | None = None, stopped: str | None = None) -> Report:
        """Make the last checks, and return the final report."""
        is_failure = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
        if error is not None and is_failure:
            self._dispatcher.emit("on_error", error)
            self._error = None if self._explains(error) else _described(error)
        if isinstance(error, KeyboardInterrupt):
            stopped = "it was interrupted"
        self._dispatcher.emit("on_end")
        self._is_emulated |= emulation.is_on
        self._final = dataclasses.replace(
            self.report, stopped=stopped, ended_by_error=bool(is_failure)
        )
        return self._final

    def _explains(self, error: BaseException) -> bool:
        """Return whether a finding accounts for an error, or for the NaN that came before it."""
        journal = self._journal
        if journal.explained_error in causes_of(error):
            return True
        step = journal.not_finite_step
        follows_nan = journal.learning_ended or (step is not None and step >= journal.step - 1)
        return bool(follows_nan and journal.findings)

    @property
    def report(self) -> Report:
        """The findings, the notes and the figures so far."""
        if self._final is not None:
            return self._final
        journal, reason = self._journal, self._why_not_checked()
        return Report(
            "not_checked" if reason else "faulty" if journal.findings else "healthy",
            steps=journal.steps,
            skipped_steps=journal.skipped_steps,
            half_flops_share=journal.half_flops_share,
            keep_fp32=list(journal.keep_fp32),
            findings=list(journal.findings),
            notes=list(journal.notes.values()),
            dtypes=dict(journal.dtypes),
            checked=list(journal.checked.values()),
            emulated=self._is_emulated,
            fixed=journal.is_fixed,
            reason=reason,
        )

    def _why_not_checked(self) -> str | None:
        journal = self._journal
        if self._error:
            return f"the script {self._error}, which was not traced to mixed precision."
        if journal.findings:
            return None
        if not journal.backward_passes:
            return "the script ran no backward pass in this process, so there was no training."
        ends_in_nan = bool(journal.losses) and math.isnan(journal.losses[-1])
        failure = journal.learning_ended or ("the last loss is not finite" if ends_in_nan else None)
        if failure or journal.is_undiagnosed:
            cause = journal.notes.get("unexplained", "")
            return f"{failure or 'a step failed'}, and no fault explains it. {cause}".strip()
        return None


def _described(error: BaseException) -> str:
    cause = next((x for x in causes_of(error) if isinstance(x, Exception)), None)
    if isinstance(error, SystemExit) and cause is None:
        return f"exited with {error.code!r}"
    return f"raised {error_text(cause or error).rstrip('.')}"


def _warn(text: str) -> None:
    line = users_line()
    warnings.warn_explicit(f"amp_zoo: {text}", RuntimeWarning, line.file, line.number)
