"""Turn Ctrl-C and SIGTERM into a request that the loop answers between two steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Slurm sends SIGTERM. Hydra's submitit launcher asks it for SIGUSR2, shortly before the time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Interrupted(BaseException):
    """The user or a scheduler asked the run to stop. Like Ctrl-C, it is no error to catch.

    Its argument is the signal's name.
    """


class StopRequest:
    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    def check(self) -> None:
        if self.signal is not None:
            raise Interrupted(self.signal.name)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # no other may set handlers
                for number in STOP_SIGNALS:
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = signal.Signals(number)
