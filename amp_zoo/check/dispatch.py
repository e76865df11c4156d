"""Hand each of the probe's events to the rules that listen for it, and record what they return."""

import collections
import functools
import os
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from amp_zoo.check.record import Gap, Record, Result
from amp_zoo.check.rules.rule import Rule
from amp_zoo.diagnosis.finding import Finding
from amp_zoo.precision.torch_private.ops import is_capturing_graph
from amp_zoo.probe.events import Listener
from amp_zoo.probe.frames import error_text
from amp_zoo.probe.mode import SwitchedMode
from amp_zoo.probe.recorder import Recorder
from amp_zoo.probe.steps import Loop

_IN_EACH_STEP = ("before_forward", "after_forward", "before_backward", "after_backward")


class Dispatcher:
    """The probe's audience.

    Args:
        record: Takes the results.
        loop: Tells the step.
        always_records: Whether the recorder keeps the ops of every step.
        announce: Is given each finding and each early warning as it appears.
        on_progress: Is called after each event.
    """

    def __init__(
        self,
        record: Record,
        loop: Loop,
        always_records: bool,
        announce: Callable[[str], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.recorder = Recorder(self, loop, always_records)
        self._record, self._loop = record, loop
        self._announce, self._on_progress = announce, on_progress
        self._listeners: dict[str, list[Rule]] = collections.defaultdict(list)
        self._process = os.getpid()
        self._busy_threads: set[int] = set()
        self._unannounced: list[str] = []

    def add(self, rule: Rule) -> None:
        for event, default in vars(Listener).items():
            if not event.startswith("_") and getattr(type(rule), event) is not default:
                self._listeners[event].append(rule)

    @property
    def is_listening(self) -> bool:
        is_ours = SwitchedMode.diagnoses or threading.get_ident() in self._busy_threads
        return not is_ours and os.getpid() == self._process and not is_capturing_graph()

    def emit(self, event: str, *args: Any) -> None:
        if not (self._listeners[event] and self.is_listening):
            return
        self._busy_threads.add(thread := threading.get_ident())
        try:
            with self.recorder.paused():
                rests = event in _IN_EACH_STEP and not self.recorder.is_recording
                for rule in self._listeners[event]:
                    if not (rests and rule.needs_a_recording):
                        self._take(rule, getattr(rule, event), *args)
        finally:
            self._busy_threads.discard(thread)
        while self._unannounced:  # only now, as a warning may be turned into an error
            self._announce(self._unannounced.pop(0))
        self._on_progress()

    def before_op(self, *call: Any) -> list[Callable[[Any], None]]:
        waiting: list[Callable[[Any], None]] = []
        for rule in self._listeners["before_op"]:
            try:
                if see_result := rule.before_op(*call):
                    waiting.append(functools.partial(self._take, rule, see_result))
            except Exception as error:
                self._switch_off(rule, error)
        return waiting

    def _take(
        self, rule: Rule, function: Callable[..., Iterable[Result] | None], *args: Any
    ) -> None:
        """Call one of a rule's functions, and record its results."""
        try:
            for result in function(*args) or ():
                if isinstance(result, Finding) and result.kind not in rule.kinds:
                    raise KeyError(f"the kind {result.kind} is not declared")
                if text := self._record.add(result, self._loop.step):
                    self._unannounced.append(text)
        except Exception as error:
            self._switch_off(rule, error)

    def _switch_off(self, rule: Rule, error: Exception) -> None:
        for event, listeners in list(self._listeners.items()):
            self._listeners[event] = [x for x in listeners if x is not rule]
        name, place = type(rule).__name__, traceback.extract_tb(error.__traceback__)[-1]
        reason = (
            f"the rule {name} failed at step {self._loop.step} and was switched off, which is no "
            f"fault of the script: {error_text(error)} (in {place.name}, line {place.lineno})."
        )
        self._record.add(Gap(name, reason), self._loop.step)
