"""Turn Ctrl-C and a scheduler's signals into a request that the loop answers between two steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Slurm sends SIGTERM. Hydra's submitit launcher asks it for SIGUSR2, shortly before the time limit.
# Windows has no SIGUSR2.
STOP_SIGNALS = tuple(x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGUSR2"))


class Interrupted(BaseException):
    """The user or a scheduler has asked the run to stop. Its argument is the signal's name.

    Like KeyboardInterrupt, it is a BaseException, so that `except Exception` lets it pass.
    """


class StopRequest:
    """Remembers a stop signal until the run reaches a point at which it can save."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._is_requeued = False

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self.signal is not None:
            raise Interrupted(self.signal.name)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals until the block ends. Only the main thread can."""
        is_main = threading.current_thread() is threading.main_thread()
        under_submitit = "SUBMITIT_EXECUTOR" in os.environ
        with contextlib.ExitStack() as undo:
            for number in STOP_SIGNALS if is_main else ():
                is_users = number.name == "SIGUSR2" and callable(signal.getsignal(number))
                if under_submitit or not is_users:
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield
        if self._is_requeued and callable(signal.getsignal(signal.SIGUSR2)):
            signal.raise_signal(signal.SIGUSR2)  # the run is saved, so submitit may requeue it

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = signal.Signals(number)
        self._is_requeued |= self.signal.name == "SIGUSR2"  # a pre-emption brings SIGTERM too
