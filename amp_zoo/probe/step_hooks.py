"""Turn the calls of GradScalers and optimisers into events, and find where a step ends."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_zoo.precision.tensors import tensors_in
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe import graph
from amp_zoo.probe.events import Audience, Backward, ScalerError, Update
from amp_zoo.probe.frames import current_frames, users_line
from amp_zoo.probe.patching import Patch, Stock, with_subclasses, wrapped
from amp_zoo.probe.recorder import Recorder
from amp_zoo.probe.steps import Loop

_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])
_MOST_OPTIMIZERS = 3
_PASSES_KEPT = 8  # of one step, in case its gradients turn out not to be finite


class StepHooks:
    """The wrappers of the scaler and the optimiser.

    Attributes:
        passes: The latest backward passes of the running step.
    """

    def __init__(self, audience: Audience, recorder: Recorder, loop: Loop, is_thorough: bool):
        self.passes: list[Backward] = []
        self._audience, self._emit, self._recorder, self._loop = (
            audience,
            audience.emit,
            recorder,
            loop,
        )
        self._is_thorough, self._steps_awaited = is_thorough, 0
        self._scaler_step: Update | None = None  # while `GradScaler.step` runs
        self._scaler_calls: set[tuple[int, str]] = set()  # that are running, by thread
        self._running: list[tuple[Any, Update | None]] = []  # optimisers' steps, with their frames

    def hook(self, owner: Any, name: str, handler: Stock) -> Patch:
        """Let a handler answer the script's calls of a function, and no one else's."""

        def if_listening(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
            if self._audience.is_listening:
                return handler(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return wrapped(owner, name, torch.compiler.disable(if_listening))

    def patches(self) -> Iterator[Patch]:
        yield self.hook(GradScaler, "__init__", self._build_scaler)
        yield with_subclasses(GradScaler, self._scaler_patches)
        yield self.hook(Optimizer, "__init__", self._build_optimizer)
        yield register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer))
        yield register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))

    def after_backward(self, is_after_update: bool) -> None:
        """Keep the tape short while gradients accumulate, or are applied by hand."""
        if len(self.passes) > _PASSES_KEPT:
            self.passes.pop(0).end()
        if is_after_update:
            self._end_passes()
        else:
            with self._recorder.paused():
                self._recorder.shorten_tape(keeps_graphs=True)

    # The scaler

    def _scaler_patches(self, cls: type) -> Iterator[Patch]:
        """A subclass, like ShardedGradScaler, may override a method and never call it."""
        handlers: dict[str, Stock] = {
            "scale": self._scale,
            "get_scale": self._get_scale,
            "unscale_": self._unscale,
            "step": self._step_through_scaler,
            "update": self._update_scaler,
        }
        for name, handler in handlers.items():
            if name in vars(cls):
                yield self.hook(cls, name, functools.partial(self._outermost, name, handler))

    def _outermost(
        self, name: str, handler: Stock, stock: Stock, scaler: GradScaler, /, *args: Any, **kw: Any
    ) -> Any:
        key = threading.get_ident(), name
        if key in self._scaler_calls or not scaler.is_enabled():
            return stock(scaler, *args, **kw)
        self._scaler_calls.add(key)
        try:
            return handler(stock, scaler, *args, **kw)
        finally:
            self._scaler_calls.discard(key)

    def _build_scaler(self, stock: Stock, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        stock(scaler, *args, **kwargs)
        self._emit("on_scaler_built", scaler, users_line())

    def _scale(self, stock: Stock, scaler: GradScaler, outputs: Any) -> Any:
        self._loop.uses_scaler = True
        writer = self._recorder.writer
        with self._recorder.paused():
            writer.scale = scale = watching.loss_scale_of(scaler)
        try:
            result = stock(scaler, outputs)
        finally:
            writer.scale = None
        with self._recorder.paused():
            for loss, scaled in zip(tensors_in(outputs), tensors_in(result), strict=False):
                graph.mark_scaled(scaled, graph.Scaling(loss.detach(), scale))
        return result

    def _get_scale(self, stock: Stock, scaler: GradScaler) -> float:
        self._emit("on_scale_read")
        return stock(scaler)

    def _unscale(self, stock: Stock, scaler: GradScaler, optimizer: Optimizer) -> None:
        if self._scaler_step:
            return stock(scaler, optimizer)
        if watching.scaler_stage(scaler, optimizer) == "ready":
            self._emit("before_unscale", scaler, optimizer, users_line())
        with self._reporting_errors("unscale_", scaler, optimizer), self._recorder.paused():
            return stock(scaler, optimizer)

    def _step_through_scaler(
        self, stock: Stock, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        with self._recorder.paused():
            update = Update(optimizer, users_line(), scaler, watching.loss_scale_of(scaler))
        stage = watching.scaler_stage(scaler, optimizer)
        if stage != "stepped":  # then it is about to raise
            self._loop.before_step(optimizer)
        if stage == "ready":
            self._emit("before_unscale", scaler, optimizer, update.line)
        self._scaler_step = update
        self._recorder.enter_optimizer(True)
        try:
            with self._reporting_errors("step", scaler, optimizer, "closure" in kwargs):
                result = stock(scaler, optimizer, *args, **kwargs)
            update.is_skipped = watching.found_overflow(scaler, optimizer)
        finally:
            self._scaler_step = None
            self._recorder.enter_optimizer(False)
        self._end_step(update)
        return result

    def _update_scaler(self, stock: Stock, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        with self._reporting_errors("update", scaler, None), self._recorder.paused():
            stock(scaler, *args, **kwargs)
        self._emit("on_scaler_update", scaler, users_line())

    @contextlib.contextmanager
    def _reporting_errors(
        self, method: str, scaler: GradScaler, optimizer: Optimizer | None, closure: bool = False
    ) -> Iterator[None]:
        stage = "ready" if optimizer is None else watching.scaler_stage(scaler, optimizer)
        try:
            yield
        except Exception as error:
            if not any(update for _, update in self._running):  # else it is the optimiser's own
                failure = ScalerError(error, method, scaler, optimizer, stage, closure)
                self._emit("on_scaler_error", failure)
            raise

    # The optimiser

    def _build_optimizer(self, stock: Stock, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._loop.has_built_optimizer = True
        stock(optimizer, *args, **kwargs)
        self._emit("on_optimizer_built", optimizer, users_line())

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._audience.is_listening:
            return None
        if self._running:  # a wrapper's or a subclass's step, unless that has raised since
            self._running = [x for x in self._running if x[0] in current_frames()]
        frame = next(x for x in current_frames() if x.f_globals is _OPTIMIZER_GLOBALS)
        if self._running:
            self._running.append((frame, None))
            return None
        update = self._scaler_step or Update(optimizer, users_line(), None)
        update.checks_all_gradients = self._is_thorough or self._loop.is_measured_step
        self._running.append((frame, update))
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._begin_update(update)
            return None
        has_begun = False

        def closure_then_update() -> Any:
            nonlocal has_begun
            self._recorder.enter_optimizer(False)
            loss = closure()  # the gradients exist only after it. L-BFGS calls it many times.
            if not has_begun:
                has_begun = True
                self._begin_update(update)
            self._recorder.enter_optimizer(True)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_update}
        return (args[0], closure_then_update, *args[2:]), kwargs

    def _begin_update(self, update: Update) -> None:
        if update.scaler is None:
            self._loop.before_step(update.optimizer)
        self._recorder.enter_optimizer(True)
        self._emit("before_update", update)

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._audience.is_listening and self._running and (update := self._running.pop()[1]):
            self._emit("after_update", update)
            self._recorder.enter_optimizer(update.scaler is not None)
            if update.scaler is None:
                self._end_step(update)

    def _end_step(self, update: Update) -> None:
        self._emit("after_step", update)
        self._loop.after_step(update.is_skipped)
        self._end_passes()

    def _end_passes(self) -> None:
        recorder = self._recorder
        while self.passes:
            self.passes.pop().end()
        with recorder.paused():
            # A GAN's generator has run before the critic's step, and has its own pass after it.
            self._steps_awaited = self._steps_awaited + 1 if recorder.shorten_tape() else 0
            if not 0 < self._steps_awaited <= _MOST_OPTIMIZERS:
                recorder.stop_recording()
            recorder.show_ops(self._is_thorough or self._loop.is_measured_step)
            self._emit("before_next_step")
