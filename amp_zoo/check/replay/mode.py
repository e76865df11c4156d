"""A TorchFunctionMode that is in force only between modules, as it slows every op that it sees."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from amp_zoo.precision.torch_private import watching

_NOTHING = contextlib.nullcontext()
# Loops over all parameters read these thousands of times a step, and no rule or replay needs them.
_PLAIN_READS = {
    getattr(torch.Tensor, name).__get__
    for name in ("grad", "shape", "dtype", "device", "layout", "is_sparse", "requires_grad")
}


class BetweenModules(TorchFunctionMode):
    """Gives `_handle` each function of torch that its thread calls at depth 0."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._depth = 0  # of calls that are recorded whole, and of pauses
        self._pauses = 0
        self._is_entered = self._is_handling = self._looks_inside = self._is_asleep = False
        self._modes_below = 0

    def start(self) -> None:
        self._modes_below = watching.function_mode_count()
        self._enter_or_leave_mode()
        _started.add(self)

    def stop(self) -> None:
        self._depth += 1
        watching.remove_function_mode(self)
        self._is_entered, self._thread = False, -1

    def move_to_this_thread(self) -> None:
        """Follow the thread that trains. In the one before, the mode then hands on every call."""
        if not self.is_in_own_thread and self._depth == 0:
            self._thread, self._is_entered = threading.get_ident(), False
            watching.remove_function_mode(self)
            self.start()

    @property
    def is_in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Record and observe nothing until the block ends."""
        is_paused_already = self._pauses > 0 and not self._looks_inside  # as at most events
        return _NOTHING if is_paused_already or not self.is_in_own_thread else self._pause()

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        looked_inside, self._looks_inside = self._looks_inside, False
        self._depth += 1
        self._pauses += 1
        self._enter_or_leave_mode()
        try:
            yield
        finally:
            self._depth -= 1
            self._pauses -= 1
            self._looks_inside = looked_inside
            self._enter_or_leave_mode()

    def sleep(self, is_asleep: bool = True) -> None:
        """Skip the functions between modules, such as an optimiser's, until the next module."""
        if self.is_in_own_thread:
            self._is_asleep = is_asleep
            self._enter_or_leave_mode()

    def _enter_or_leave_mode(self) -> None:
        if self._is_handling:  # torch has taken the mode off its stack, and will put it back
            return
        is_wanted = not self._is_asleep and (self._depth == 0 or self._looks_inside)
        if self._is_entered and not is_wanted:
            self._is_entered = not watching.pop_function_mode(self)
            self._modes_below = watching.function_mode_count()
            return
        # Above a mode that the script has entered since, the script would leave ours instead.
        is_covered = watching.function_mode_count() > self._modes_below
        if is_wanted and not (self._is_entered or is_covered):
            watching.push_function_mode(self)
            self._is_entered = True

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_handling or not self.is_in_own_thread:
            return function(*args, **kwargs)
        if (self._depth and not self._looks_inside) or function in _PLAIN_READS:
            return function(*args, **kwargs)
        self._is_handling = True
        self._depth += 1
        try:
            return self._handle(function, args, kwargs)
        finally:
            self._depth -= 1
            self._is_handling = False

    def _handle(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _stop_all() -> None:
    for mode in _started:
        mode.stop()


_started: weakref.WeakSet[BetweenModules] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_all)  # a DataLoader's worker has nothing to record
watching.never_compile_on_its_own(BetweenModules.__torch_function__)
watching.never_compile_on_its_own(BetweenModules._enter_or_leave_mode)
