"""Count the optimiser steps, and say when a script has run for long enough."""

import dataclasses
import time
from collections.abc import Callable
from typing import NoReturn

from torch.optim import Optimizer

from amp_zoo.check.journal import Journal

_BACKWARD_PASSES_WITHOUT_A_STEP = 1024  # more than any accumulation has


@dataclasses.dataclass(frozen=True)
class Limits:
    """When to call `stop`, which gets the reason. 0 steps means that nothing stops the script."""

    stop: Callable[[str], NoReturn]
    steps: int
    seconds: float | None = None  # from the first step on


class StepCounter:
    """Several optimisers that take turns, as in a GAN, make one step together."""

    def __init__(self, journal: Journal, limits: Limits | None) -> None:
        self._journal = journal
        self._limits = limits if limits and limits.steps else None
        self._stepped: set[int] = set()  # the ids of the optimisers in the running step
        self._is_skipped = False
        self._passes_at_step = self._calls_at_step = 0
        self._start: float | None = None

    def before_backward(self) -> None:
        journal = self._journal
        journal.backward_passes += 1
        journal.gradient_calls += 1
        if self._limits is None:
            return
        if journal.learning_ended:
            self._limits.stop(journal.learning_ended)
        if journal.backward_passes - self._passes_at_step > _BACKWARD_PASSES_WITHOUT_A_STEP:
            self._limits.stop(f"{_BACKWARD_PASSES_WITHOUT_A_STEP} backward passes had no step")

    def before_step(self, optimizer: Optimizer) -> None:
        """Begin a new step, if this optimiser has had its turn in the last one."""
        journal = self._journal
        has_new_gradients = journal.gradient_calls > self._calls_at_step
        is_new = optimizer not in journal.optimizers
        journal.optimizers.add(optimizer)
        # One that is new after the first steps is a new phase, as after resuming.
        begins = id(optimizer) in self._stepped or (is_new and journal.steps > 1)
        if not self._stepped or (begins and has_new_gradients):
            self._stop_at_a_limit()
            journal.steps += 1
            self._stepped, self._is_skipped = set(), False
        self._stepped.add(id(optimizer))
        self._passes_at_step, self._calls_at_step = journal.backward_passes, journal.gradient_calls
        journal.step = journal.steps - 1

    def after_step(self, is_skipped: bool) -> None:
        self._journal.skipped_steps += is_skipped and not self._is_skipped
        self._is_skipped |= is_skipped
        self._journal.step = self._journal.steps

    def _stop_at_a_limit(self) -> None:
        if (limits := self._limits) is None:
            return
        self._start = self._start or time.monotonic()
        if self._journal.steps >= limits.steps:
            limits.stop(f"it had taken {limits.steps} steps (--steps)")
        if limits.seconds and time.monotonic() - self._start > limits.seconds:
            limits.stop(f"it had trained for {limits.seconds:.0f} s (--steps runs it for longer)")
