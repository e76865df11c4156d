"""Hand each event to the rules that listen for it."""

import collections
import functools
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

from amp_zoo.check.events import Rule
from amp_zoo.check.journal import Journal
from amp_zoo.check.names import ModuleNames
from amp_zoo.check.replay.recorder import Recorder
from amp_zoo.diagnosis.subject import Subject, error_text


class Dispatcher:
    """Holds the rules, and the recorder that they share."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.names = journal, ModuleNames()
        self.recorder = Recorder(self.names, self.emit, self._observe_op)
        self._listeners: dict[str, list[Rule]] = collections.defaultdict(list)
        self.on_progress: Callable[[], None] = lambda: None
        self._process = os.getpid()
        self._busy_threads: set[int] = set()

    def add(self, rule: Rule) -> None:
        for event in vars(Rule):
            if not event.startswith("_") and getattr(type(rule), event) is not vars(Rule)[event]:
                self._listeners[event].append(rule)

    @property
    def is_listening(self) -> bool:
        """Whether a call is the script's: not a rule's, a diagnosis's or a DataLoader worker's."""
        is_ours = Subject.running_passes or threading.get_ident() in self._busy_threads
        return not is_ours and os.getpid() == self._process

    def emit(self, event: str, *args: Any) -> None:
        if not (self._listeners[event] and self.is_listening):
            return
        self._busy_threads.add(thread := threading.get_ident())
        try:
            with self.recorder.paused():
                for rule in list(self._listeners[event]):
                    self.guarded(rule, getattr(rule, event), *args)
        finally:
            self._busy_threads.discard(thread)
        self.journal.announce()
        self.on_progress()

    def _observe_op(self, *call: Any) -> list[Callable[[Any], Any]]:
        """Tell the rules of an op, and return what they want to have called with its result."""
        waiting: list[Callable[[Any], Any]] = []
        for rule in self._listeners["before_op"]:
            if see_result := self.guarded(rule, rule.before_op, *call):
                waiting.append(functools.partial(self.guarded, rule, see_result))
        return waiting

    def guarded(self, rule: Rule, function: Callable[..., Any], *args: Any) -> Any:
        """Call one of a rule's functions. If it raises, switch the rule off and say so."""
        try:
            return function(*args)
        except Exception as error:
            for listeners in self._listeners.values():
                listeners[:] = [x for x in listeners if x is not rule]
            name, place = type(rule).__name__, traceback.extract_tb(error.__traceback__)[-1]
            self.journal.checked.pop(name, None)
            self.journal.note(
                f"{name} failed",
                f"The check '{name}' failed at step {self.journal.step} and was switched off, "
                f"which is no fault of the script: {error_text(error)} (in {place.name}).",
            )
            return None
