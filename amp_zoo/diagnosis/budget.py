"""Count the passes of a diagnosis, show its progress, and stop it at its time limit."""

import math
import sys
import time

USUAL_PASSES = 25  # refinements that would go past this number are left out
_USUAL_IF_HEALTHY = 8
_QUIET_SECONDS = 5


class OutOfTime(Exception):
    """The time limit has passed."""


class Budget:
    """What a diagnosis has spent.

    Args:
        time_limit: In seconds, or None for no limit.
        progress: Whether to print a line for each pass. None prints once it has been slow.
    """

    def __init__(self, time_limit: float | None = None, progress: bool | None = False) -> None:
        self.passes = 0
        self.activity = ""  # what the coming passes are for
        self.time_limit = time_limit
        self._start = time.monotonic()
        self._quiet_for = {True: -1, None: _QUIET_SECONDS, False: math.inf}[progress]
        self._passes_before_batch = 0

    def start_batch(self) -> None:
        self._passes_before_batch = self.passes

    def affords(self, passes: int, is_healthy: bool = False) -> bool:
        """Return whether that many more passes stay within the usual number for a batch."""
        usual = _USUAL_IF_HEALTHY if is_healthy else USUAL_PASSES
        return self.passes + passes <= self._passes_before_batch + usual

    def start_pass(self) -> None:
        self.check_time()
        self.passes += 1
        if (seconds := time.monotonic() - self._start) > self._quiet_for:
            print(
                f"diagnose: {seconds:.0f} s, pass {self.passes}: {self.activity}", file=sys.stderr
            )
            if self._quiet_for > 0:  # unasked, it prints a line every few seconds at most
                self._quiet_for = seconds + _QUIET_SECONDS

    def check_time(self) -> None:
        if self.time_limit is not None and time.monotonic() - self._start > self.time_limit:
            raise OutOfTime
