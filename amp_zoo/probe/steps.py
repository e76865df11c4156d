"""Count the steps of a training loop, and say when a script has run for long enough."""

import dataclasses
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_zoo.precision.tensors import is_dense, spaced_sample
from amp_zoo.precision.torch_private.watching import local_values

_BACKWARD_PASSES_WITHOUT_A_STEP = 1024  # more than any accumulation has
_LONGEST_SEARCH = 40  # skipped steps at the start, while the loss scale comes down
_LONGEST_PAUSE = 0.1  # of the time limit; before training, a script may prepare data for long


@dataclasses.dataclass(frozen=True)
class Limits:
    """When to call `stop`, which gets the reason. 0 steps means that nothing stops the script."""

    stop: Callable[[str], NoReturn]
    steps: int
    seconds: float | None = None  # of computing with a model


class Loop:
    """How far the script has come. Optimisers that take turns, as in a GAN, make one step.

    Args:
        period: The costlier measurements are made in one step of so many,
        first_steps: and in so many applied steps at the start.

    Attributes:
        step: The running one, from 0.
        gradient_calls: The backward passes, and the other calls of `autograd.grad`.
        has_inferred: Whether a result without gradients has been examined, or needed no look.
        not_finite_step: The latest step whose loss was not finite.
        mended_step: The latest in which the fix has replaced an output that was not finite.
        learning_ended: Why no further step can teach the model anything, once that is so.
    """

    def __init__(self, limits: Limits | None, period: int, first_steps: int) -> None:
        self.period = period
        self.step = self.steps = self.skipped_steps = 0
        self.backward_passes = self.gradient_calls = 0
        self.uses_autocast = self.uses_scaler = self.has_built_optimizer = self.has_inferred = False
        self.may_update_by_hand = True  # until an optimiser steps
        self.not_finite_step: int | None = None
        self.mended_step: int | None = None
        self.learning_ended: str | None = None
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_steps = first_steps
        self._limits = limits if limits and limits.steps else None
        self._stepped: set[int] = set()  # the ids of the optimisers in the running step
        self._is_skipped = False
        self._passes_at_step = self._calls_at_step = 0
        self._forward_passes: dict[Any, int] = {}  # by line
        self._seconds, self._clock = 0.0, 0.0
        self._samples: list[tuple[weakref.ref[Tensor], Tensor]] = []  # of the last pass's weights

    @property
    def is_measured_step(self) -> bool:
        return self.is_measured(self.step)

    def is_measured(self, step: int) -> bool:
        is_early = step - min(self.skipped_steps, _LONGEST_SEARCH) < self._first_steps
        return is_early or step % self.period == 0

    def before_forward(self, line: Any) -> None:
        """Count a model's call. In a script that trains nothing, such a call is a step."""
        self.stop_at_the_time_limit()
        if self._limits and not (self.backward_passes or self.has_built_optimizer):
            count = self._forward_passes[line] = self._forward_passes.get(line, 0) + 1
            # Without --steps there is a time limit, and features may be computed before training.
            if count > self._limits.steps and self._limits.seconds is None:
                self._limits.stop(f"it had made {count - 1} forward passes (--steps)")

    def before_backward(self) -> None:
        if not self.backward_passes:
            self._seconds = 0.0
        self.backward_passes += 1
        self.gradient_calls += 1
        if self._limits is None:
            return
        if self.learning_ended:
            self._limits.stop(self.learning_ended)
        if self.backward_passes - self._passes_at_step > _BACKWARD_PASSES_WITHOUT_A_STEP:
            self._limits.stop(f"{_BACKWARD_PASSES_WITHOUT_A_STEP} backward passes had no step")
        if self.may_update_by_hand:
            self._stop_at_a_limit()

    def before_step(self, optimizer: Optimizer) -> None:
        """Begin a new step, if this optimiser has had its turn in the last one."""
        has_new_gradients = self.gradient_calls > self._calls_at_step
        is_new = optimizer not in self.optimizers
        self.optimizers.add(optimizer)
        self.may_update_by_hand = False
        # One that is new after the first steps is a new phase, as after resuming.
        begins = id(optimizer) in self._stepped or (is_new and self.steps > 1)
        if not self._stepped or (begins and has_new_gradients):
            self._stop_at_a_limit()
            self.steps += 1
            self._stepped, self._is_skipped = set(), False
        self._stepped.add(id(optimizer))
        self._passes_at_step, self._calls_at_step = self.backward_passes, self.gradient_calls
        self.step, self._samples = self.steps - 1, []

    def after_step(self, is_skipped: bool) -> None:
        self.skipped_steps += is_skipped and not self._is_skipped
        self._is_skipped |= is_skipped
        self.step = self.steps

    def remember_weights(self, weights: Sequence[Tensor]) -> None:
        """Keep a few values of a pass's weights, to notice an update that no optimiser makes."""
        dense = [x for x in weights if is_dense(x)]
        self._samples = [(weakref.ref(x), _sample(x)) for x in (*dense[:2], *dense[-2:])]

    def count_update_by_hand(self) -> bool:
        """Count a step if those weights have changed. Return whether they have."""
        pairs = [(x, old) for ref, old in self._samples if (x := ref()) is not None]
        if all(torch.equal(_sample(x), old) for x, old in pairs):
            return False
        self.step = self.steps = self.steps + 1
        self._passes_at_step, self._samples = self.backward_passes, []
        return True

    def _stop_at_a_limit(self) -> None:
        if self._limits and self.steps >= self._limits.steps:
            self._limits.stop(f"it had taken {self._limits.steps} steps (--steps)")
        self.stop_at_the_time_limit()

    def stop_at_the_time_limit(self) -> None:
        if self._limits is None or not (limit := self._limits.seconds):
            return
        now = time.monotonic()
        passed, self._clock = now - (self._clock or now), now
        # The first step is diagnosed, which takes its time.
        self._seconds += passed if self.steps > 1 else min(passed, _LONGEST_PAUSE * limit)
        if self._seconds > limit:
            self._limits.stop(f"it had run for {limit:.0f} s (--steps runs it for longer)")


def _sample(weight: Tensor) -> Tensor:
    """Return some of a weight's values, such that NaNs compare as equal."""
    values = local_values(weight).detach()
    has_memory = values.untyped_storage().nbytes() > 0  # FSDP frees it between passes
    return spaced_sample(values, 256).nan_to_num() if has_memory else torch.zeros(0)
