"""A dispatch mode that is in force only while it is wanted, as it slows every op that it sees."""

import os
import threading
import weakref
from typing import Any, ClassVar

from amp_zoo.precision import torch_private
from amp_zoo.precision.torch_private import ops as private_ops


class _ThreadState(threading.local):
    is_handling = False  # torch has then taken the mode off its stack, and will put it back
    pauses = 0


class SwitchedMode(private_ops.RemovableMode):
    """Gives `handle` each op of one thread and of its backward passes, while `is_wanted`."""

    diagnoses: ClassVar[int] = 0  # passes of `amp_zoo.diagnose` that are running; they are ours

    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = None
        self._state = _ThreadState()
        self._is_active = False

    @property
    def is_wanted(self) -> bool:
        raise NotImplementedError

    def handle(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def start(self) -> None:
        """Follow the calling thread. In the one before, the mode then hands on every op."""
        self._thread = threading.get_ident()
        _started.add(self)
        self.refresh(is_forced=True)

    def stop(self) -> None:
        self._thread, self._is_active = None, False
        self.set_active(False)

    @property
    def is_started(self) -> bool:
        return self._thread is not None

    @property
    def is_in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_following(self) -> bool:
        """Whether the running code is the script's, in the followed thread or in its backward."""
        if self._state.pauses or SwitchedMode.diagnoses or self._thread is None:
            return False
        return self.is_in_own_thread or torch_private.IN_BACKWARD

    def refresh(self, is_forced: bool = False) -> None:
        """Come into force or go out of it, as is wanted now."""
        is_wanted = not self._state.pauses and self.is_wanted
        if (is_forced or is_wanted != self._is_active) and self.is_in_own_thread:
            if self._state.is_handling or torch_private.IN_BACKWARD:
                return
            self._is_active = is_wanted
            self.set_active(is_wanted)

    def paused(self) -> "_Pause":
        """Return a block in which this thread's ops are not seen."""
        return _Pause(self, self._state)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._state.is_handling or not self.is_following or private_ops.is_tracing():
            return op(*args, **kwargs)
        if types and any(map(private_ops.dispatches_itself, types)):
            return NotImplemented  # a DTensor or the like, which comes back as plain tensors
        if private_ops.facts_of(op).is_composite:  # inference mode hands these over whole
            self.set_active(True)
            try:
                return private_ops.call_composite(op, args, kwargs)
            finally:
                self.set_active(False)
        self._state.is_handling = True
        try:
            return self.handle(op, args, kwargs)
        finally:
            self._state.is_handling = False


class _Pause:
    def __init__(self, mode: SwitchedMode, state: _ThreadState) -> None:
        self._mode, self._state = mode, state

    def __enter__(self) -> None:
        self._state.pauses += 1
        self._mode.refresh()

    def __exit__(self, *exception: object) -> None:
        self._state.pauses -= 1
        self._mode.refresh()


def _stop_all() -> None:
    for mode in _started:
        mode.stop()


_started: weakref.WeakSet[SwitchedMode] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_all)  # a DataLoader's worker has nothing to record
