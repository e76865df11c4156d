"""`amp_zoo.watch`: check a training loop from inside its own process."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from amp_zoo.check.cures.choosing import with_cures
from amp_zoo.check.cures.landmarks import Landmarks
from amp_zoo.check.dispatch import Dispatcher
from amp_zoo.check.examiner import Examiner
from amp_zoo.check.record import Record
from amp_zoo.check.report import Report
from amp_zoo.check.rules import RULES
from amp_zoo.check.rules.rule import Context, Rule
from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.probe.fake_cuda import fake_cuda
from amp_zoo.probe.frames import causes_of, error_text, users_line
from amp_zoo.probe.hooks import Hooks
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.steps import Limits, Loop

# The steps between two costlier measurements. Prime, so that sampling does not keep missing work
# that the script does every N steps.
_THOROUGH_PERIOD, _LIGHT_PERIOD = 5, 53
_THOROUGH_FIRST_STEPS, _LIGHT_FIRST_STEPS = 12, 4
_RECORDED_STEPS_OF_A_WHOLE_RUN = 100


def watch(*, fix: bool = False, emulate: bool = False) -> "Watcher":
    """Check the training that runs inside a `with` block for faults of mixed precision.

    It makes the checks of `python -m amp_zoo.check`, and warns as each fault appears. It changes
    no result, never stops training, and leaves torch as it found it. The first step is compared
    with fp32, and takes a few times as long.

    To cost little, it records only the first step of each kind. A later step that fails is
    diagnosed on that one's ops and labels, with its own inputs. It protects no file.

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
        more_rules: Sequence[Callable[[Context], Rule]] = (),
    ) -> None:
        self._record = Record()
        self._loop = Loop(limits, _LIGHT_PERIOD, _LIGHT_FIRST_STEPS)
        if is_thorough:
            self._loop = Loop(limits, _THOROUGH_PERIOD, _THOROUGH_FIRST_STEPS)
        # Recording every step would slow a run that trains for real. An emulated one does not.
        self._is_whole_run = not (emulate or (limits and limits.steps))
        self._on_progress = on_progress
        records_all = is_thorough or emulate or fix
        self._dispatcher = Dispatcher(
            self._record, self._loop, records_all, announce, self._progress
        )
        recorder = self._dispatcher.recorder
        self._examiner = Examiner(recorder.names, fix)
        self._hooks = Hooks(self._dispatcher, recorder, self._loop, is_thorough)
        context = Context(self._loop, recorder, self._record, self._examiner, self._hooks.passes)
        rules: list[type[Rule]] = [Landmarks, *RULES]
        for rule in rules:
            context.rules[rule] = rule(context)
            self._dispatcher.add(context.rules[rule])
        for make in more_rules:
            self._dispatcher.add(make(context))
        self._record.with_cures = functools.partial(with_cures, script=context.rules[Landmarks])
        self._emulate, self._is_emulated = emulate, emulate
        self._undo, self._uncompiled = contextlib.ExitStack(), contextlib.ExitStack()
        self._error: str | None = None  # one of the script's that no finding accounts for
        self._is_stopped = False
        self._final: Report | None = None

    def __enter__(self) -> Self:
        if self._final is not None or Watcher._open is self:
            raise UserError("A watcher runs once. Call amp_zoo.watch() again for another.")
        if Watcher._open is not None:  # as when `check` runs a script that watches itself
            self._record, self._loop = Watcher._open._record, Watcher._open._loop
            return self
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, Watcher, "_open", None)
            Watcher._open = self
            if self._emulate:
                undo.enter_context(fake_cuda())
            if self._dispatcher.recorder.always_records:  # Inductor's kernels cannot be followed
                undo.push(self._uncompiled).enter_context(torch.compiler.set_stance("force_eager"))
            for patch in self._hooks.patches():
                undo.enter_context(patch)
            undo.callback(live_bytes.clear)
            undo.callback(self._examiner.remove_fixes)
            undo.callback(self._dispatcher.recorder.stop)
            self._dispatcher.recorder.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if Watcher._open is self:
            with self._undo:
                self.finish(error)
            # The rules and the tape hold modules and batches.
            del self._dispatcher, self._hooks, self._examiner
            self._record = Record()

    def _progress(self) -> None:
        self._examiner.free_memory()
        recorder = self._dispatcher.recorder
        is_late = self._is_whole_run and self._loop.step >= _RECORDED_STEPS_OF_A_WHOLE_RUN
        if is_late and recorder.always_records and not recorder.writer.tape.items:
            recorder.always_records = False
            self._uncompiled.close()
        self._on_progress()

    def finish(self, error: BaseException | None = None, stopped: str | None = None) -> Report:
        """Make the last checks, and return the final report."""
        is_failure = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
        if error is not None and is_failure:
            self._dispatcher.emit("on_error", error)
            self._error = None if self._explains(error) else _described(error)
        if isinstance(error, KeyboardInterrupt):
            stopped = "it was interrupted"
        self._is_stopped = stopped is not None
        self._hooks.finish()
        self._dispatcher.emit("on_end")
        self._record.renew_cures()
        self._is_emulated |= emulation.is_on
        self._final = dataclasses.replace(
            self.report, stopped=stopped, ended_by_error=bool(is_failure)
        )
        return self._final

    def _explains(self, error: BaseException) -> bool:
        """Return whether a finding accounts for an error, or for the NaN that came before it."""
        loop = self._loop
        if self._record.explained_error in causes_of(error):
            return True
        step = loop.not_finite_step
        follows_nan = loop.learning_ended or (step is not None and step >= loop.step - 1)
        return bool(follows_nan and self._record.findings)

    @property
    def report(self) -> Report:
        """The findings, the notes and the figures so far."""
        if self._final is not None:
            return self._final
        loop = self._loop
        report = self._record.report(loop.steps, loop.skipped_steps, self._is_emulated)
        return report.with_gap(reason) if (reason := self._why_not_checked(report)) else report

    def _why_not_checked(self, report: Report) -> str | None:
        """Return what is missing from the run as a whole. The rules tell their own gaps."""
        loop = self._loop
        if self._error:
            return f"the script {self._error}, which was not traced to mixed precision."
        if report.findings:
            return None
        if not loop.backward_passes and not (loop.has_inferred or report.half_flops_share):
            return "the script ran no backward pass in this process, and no model."
        if not loop.backward_passes and self._is_stopped:
            return "the script was stopped before any backward pass, so it may yet have trained."
        ends_in_nan = loop.not_finite_step is not None and loop.not_finite_step >= loop.step - 1
        cause = " It fails in fp32 too." * self._record.has_note("fails_in_fp32")
        failure = loop.learning_ended or ("the last loss is not finite" if ends_in_nan else None)
        return (
            f"{failure}, and no fault of mixed precision explains that.{cause}" if failure else None
        )


def _described(error: BaseException) -> str:
    cause = next((x for x in causes_of(error) if isinstance(x, Exception)), None)
    if isinstance(error, SystemExit) and cause is None:
        return f"exited with {error.code!r}"
    return f"raised {error_text(cause or error).rstrip('.')}"


def _warn(text: str) -> None:
    line = users_line()
    warnings.warn_explicit(f"amp_zoo: {text}", RuntimeWarning, line.file, line.number)
