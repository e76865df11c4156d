"""Wrap the functions of torch that a training loop calls, and turn each call into an event."""

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from amp_zoo.check import graph
from amp_zoo.check.callers import is_users, users_line
from amp_zoo.check.dispatch import Dispatcher
from amp_zoo.check.events import Backward, Update
from amp_zoo.check.patching import wrapped, wrapped_class_method
from amp_zoo.check.steps import StepCounter
from amp_zoo.diagnosis.source import Line, current_frames
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in
from amp_zoo.precision.torch_private import watching

Stock = Callable[..., Any]
_MEASURED_CALLS = 4  # of backward() from each new line, whatever the step


class Taps:
    """The wrappers. Each gets torch's own function first, and then that function's arguments.

    Args:
        dispatcher: Takes the events.
        counter: Counts the steps, and may stop the script.
        is_thorough: Whether to look at everything in every step, at some cost in time.
    """

    def __init__(self, dispatcher: Dispatcher, counter: StepCounter, is_thorough: bool) -> None:
        self._dispatcher, self._emit = dispatcher, dispatcher.emit
        self._journal, self._recorder = dispatcher.journal, dispatcher.recorder
        self._counter, self._is_thorough = counter, is_thorough
        self._open_blocks = 0
        self._backward_calls: dict[Line, int] = {}
        self._scaler_step: Update | None = None  # while `GradScaler.step` runs
        self._running: list[tuple[Any, Update | None]] = []  # optimisers' steps, with their frames

    def patches(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        recorder = self._recorder
        yield wrapped(nn.Module, "__call__", recorder.call_module)
        yield wrapped_class_method(torch.autograd.Function, "apply", recorder.apply_function)
        yield wrapped(torch.jit.ScriptFunction, "__call__", recorder.apply_function)
        yield self._tap(torch.autocast, "__enter__", self._enter_autocast)
        yield self._tap(torch.autocast, "__exit__", self._exit_autocast)
        yield self._tap(torch, "clear_autocast_cache", self._clear_cache)
        yield self._tap(*watching.AUTOGRAD_ENGINE, self._run_backward)
        yield self._tap(GradScaler, "__init__", self._build_scaler)
        yield self._tap(GradScaler, "scale", self._scale)
        yield self._tap(GradScaler, "get_scale", self._get_scale)
        yield self._tap(GradScaler, "unscale_", self._unscale)
        yield self._tap(GradScaler, "step", self._step_through_scaler)
        yield self._tap(GradScaler, "update", self._update_scaler)
        yield register_optimizer_step_pre_hook(torch.compiler.disable(self._before_optimizer))
        yield register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer))
        for owner in (Optimizer, GradScaler):
            yield self._tap(owner, "state_dict", self._telling("on_saved"))
            yield self._tap(owner, "load_state_dict", self._telling("on_loaded"))
        yield self._tap(Optimizer, "zero_grad", self._unrecorded)
        yield self._tap(nn.Module, "zero_grad", self._unrecorded)
        for scheduler in _schedulers():
            yield self._tap(scheduler, "step", self._telling("on_scheduler_step"))
        yield self._tap(*watching.MODULE_CONVERSION, self._convert_module)
        yield self._tap(*watching.NEXT_BATCH, self._next_batch)

    def _tap(self, owner: Any, name: str, handler: Stock) -> contextlib.AbstractContextManager[Any]:
        def if_listening(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
            if self._dispatcher.is_listening:
                return handler(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return wrapped(owner, name, torch.compiler.disable(if_listening))

    def _telling(self, event: str) -> Stock:
        def handler(stock: Stock, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = stock(owner, *args, **kwargs)
            self._emit(event, owner, users_line())
            return result

        return handler

    def _unrecorded(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Spare a loop over all parameters the recorder's cost."""
        with self._recorder.paused():
            return stock(*args, **kwargs)

    # Autocast

    def _enter_autocast(self, stock: Stock, block: Any) -> Any:
        if not self._recorder.is_in_own_thread:
            return stock(block)
        was_on = torch.is_autocast_enabled(self._recorder.device_type)
        result = stock(block)
        self._recorder.sleep(False)
        self._open_blocks += 1
        if watching.requested_autocast(block) in HALF_DTYPES:
            self._journal.uses_autocast = True
            self._recorder.see_autocast(block.device)
        elif was_on and self._journal.step == 0:
            self._emit("on_autocast_disabled", _line_of(block))
        if self._open_blocks == 1:
            self._emit("on_autocast", _line_of(block))
        return result

    def _exit_autocast(self, stock: Stock, block: Any, *exception: Any) -> Any:
        if self._recorder.is_in_own_thread:
            self._open_blocks = max(self._open_blocks - 1, 0)
        return stock(block, *exception)

    def _clear_cache(self, stock: Stock) -> None:
        """torch calls this too, when the outermost block ends."""
        self._recorder.block += self._recorder.is_in_own_thread
        stock()

    # The backward pass

    def _run_backward(
        self, stock: Stock, outputs: Any, gradients: Any, *args: Any, **kw: Any
    ) -> Any:
        is_nested = torch_private.IN_BACKWARD  # as under reentrant checkpointing
        retains_graph, _, inputs = args[:3]
        # A loop may take its weights' gradients from autograd.grad, and assign them itself.
        is_for_weights = len(inputs) > 1 and all(isinstance(x, nn.Parameter) for x in inputs)
        trains = kw["accumulate_grad"] or (is_for_weights and not retains_graph)
        if is_nested or not trains or not all(map(torch.is_tensor, outputs)):
            self._journal.gradient_calls += not is_nested
            return stock(outputs, gradients, *args, **kw)
        self._counter.before_backward()
        self._recorder.move_to_this_thread()
        with self._recorder.paused():
            backward = self._describe_backward(outputs, gradients)
            backward.leaves = backward.leaves if kw["accumulate_grad"] else None
            self._emit("before_backward", backward)
            try:
                result = stock(outputs, gradients, *args, **kw)
            except Exception as error:
                self._journal.failed_backward = error, backward
                raise
            self._emit("after_backward", backward)
        if len(self._backward_calls) == 1:  # else the next loss may be computed from this graph
            self._rest()
        return result

    def _describe_backward(self, outputs: Any, gradients: Any) -> Backward:
        line = users_line()
        calls = self._backward_calls[line] = self._backward_calls.get(line, 0) + 1
        counts, scalings = graph.scalings_in(outputs) if self._journal.uses_scaler else ({0}, [])
        scale = scalings[0].scale if scalings else 1.0
        with torch.no_grad():
            pairs = [(x, g) for x, g in zip(outputs, gradients, strict=True) if g is not None]
            value = sum(float((x.float() * g).sum()) for x, g in pairs)
            is_finite = math.isfinite(value)
            if scalings and not is_finite:  # a half loss can overflow by the scale alone
                is_finite = 0 not in counts and all(x.loss.isfinite().all() for x in scalings)
        if not is_finite:
            self._journal.not_finite_step = self._journal.step
        is_measured = self._journal.is_measured_step or calls <= _MEASURED_CALLS
        return Backward(
            line,
            roots=[(self._recorder.slot_for(x), g.detach()) for x, g in pairs],
            value=value / scale if scale else math.nan,
            is_finite=is_finite,
            scalings=counts,
            scale=scale,
            autocast=self._recorder.setting().autocast,
            leaves=graph.leaves_of(outputs) if is_measured else None,
        )

    # The scaler

    def _build_scaler(self, stock: Stock, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        stock(scaler, *args, **kwargs)
        self._emit("on_scaler_built", scaler, users_line())

    def _scale(self, stock: Stock, scaler: GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return outputs
        self._journal.uses_scaler = True
        with self._recorder.paused():
            result = stock(scaler, outputs)
            scale = watching.loss_scale_of(scaler)
            for loss, scaled in zip(tensors_in(outputs), tensors_in(result), strict=False):
                graph.mark_scaled(scaled, graph.Scaling(loss.detach(), scale))
                self._recorder.add_scaling(loss, scaled, scale)
        return result

    def _get_scale(self, stock: Stock, scaler: GradScaler) -> float:
        self._emit("on_scale_read")
        return stock(scaler)

    def _unscale(self, stock: Stock, scaler: GradScaler, optimizer: Optimizer) -> None:
        if not scaler.is_enabled() or self._scaler_step:
            return stock(scaler, optimizer)
        if watching.scaler_stage(scaler, optimizer) == "ready":
            self._emit("before_unscale", scaler, optimizer, users_line())
        with self._scaler_call(scaler, optimizer):
            stock(scaler, optimizer)
        self._rest()
        return None

    def _step_through_scaler(
        self, stock: Stock, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if not scaler.is_enabled():
            return stock(scaler, optimizer, *args, **kwargs)
        update = Update(optimizer, users_line(), scaler, watching.loss_scale_of(scaler))
        stage = watching.scaler_stage(scaler, optimizer)
        if stage != "stepped":  # then it is about to raise
            self._counter.before_step(optimizer)
        if stage == "ready":
            self._emit("before_unscale", scaler, optimizer, update.line)
        self._scaler_step = update
        try:
            with self._scaler_call(scaler, optimizer):
                result = stock(scaler, optimizer, *args, **kwargs)
                update.is_skipped = watching.found_overflow(scaler, optimizer)
        finally:
            self._scaler_step = None
        self._end_step(update)
        return result

    def _update_scaler(self, stock: Stock, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        with self._scaler_call(scaler, None):
            stock(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._emit("on_scaler_update", scaler, users_line())

    @contextlib.contextmanager
    def _scaler_call(self, scaler: GradScaler, optimizer: Optimizer | None) -> Iterator[None]:
        try:
            with self._recorder.paused():
                yield
        except Exception as error:
            self._emit("on_scaler_error", error, scaler, optimizer)
            raise

    # The optimiser

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._dispatcher.is_listening:
            return None
        if self._running:  # a wrapper's or a subclass's step, unless that has raised since
            frames = set(current_frames())
            self._running = [x for x in self._running if x[0] in frames]
        frame = next(x for x in current_frames() if x.f_globals is _OPTIMIZER_GLOBALS)
        if self._running:
            self._running.append((frame, None))
            return None
        update = self._scaler_step or Update(optimizer, users_line(), None)
        update.checks_all_gradients = self._is_thorough or self._journal.is_measured_step
        self._running.append((frame, update))
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._begin_update(update)
            return None
        has_begun = False

        def closure_then_update() -> Any:
            nonlocal has_begun
            loss = closure()  # the gradients exist only after it. L-BFGS calls it many times.
            if not has_begun:
                has_begun = True
                self._begin_update(update)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_update}
        return (args[0], closure_then_update, *args[2:]), kwargs

    def _begin_update(self, update: Update) -> None:
        if update.scaler is None:
            self._counter.before_step(update.optimizer)
        self._emit("before_update", update)
        self._recorder.sleep()

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._dispatcher.is_listening and self._running and (update := self._running.pop()[1]):
            self._emit("after_update", update)
            if update.scaler is None:
                self._end_step(update)

    def _end_step(self, update: Update) -> None:
        self._emit("after_step", update)
        is_alone = len(self._journal.optimizers) == 1 and self._journal.steps > 1
        with self._recorder.paused():
            self._recorder.forget_before_update(update.optimizer, is_alone)
        self._counter.after_step(update.is_skipped)
        self._rest()

    def _rest(self) -> None:
        """Leave the code up to the next forward pass unobserved, unless it is being measured."""
        is_wanted = self._is_thorough or self._journal.is_measured_step
        self._recorder.sleep(not (is_wanted or self._recorder.must_stay_awake))

    # The rest

    def _convert_module(self, stock: Stock, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            was_half = _has_half_weights(module)
            result = stock(module, *args, **kwargs)
            if _has_half_weights(module) and not was_half:
                self._emit("on_cast", module, users_line())
        return result

    def _next_batch(self, stock: Stock, iterator: Any) -> Any:
        start = time.perf_counter()
        with self._recorder.paused():
            batch = stock(iterator)
        self._emit("on_wait", time.perf_counter() - start)
        return batch


_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])


def _has_half_weights(module: nn.Module) -> bool:
    return any(x.dtype in HALF_DTYPES for x in module.parameters(recurse=False))


def _schedulers() -> list[type]:
    """Return torch's scheduler classes that have a `step` of their own."""
    classes = {x for x in vars(lr_scheduler).values() if isinstance(x, type)}
    return [x for x in classes if issubclass(x, lr_scheduler.LRScheduler) and "step" in vars(x)]


def _line_of(block: Any) -> Line:
    """Return the line of an autocast block that is being entered: its `with`, or its decorator."""
    function = torch_private.decorated_function(block)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if code is None or not is_users(code.co_filename):
        return users_line()
    lines = [Line(code.co_filename, code.co_firstlineno + n) for n in range(4)]  # its decorators
    return next((x for x in lines if "autocast" in x.source), users_line())
