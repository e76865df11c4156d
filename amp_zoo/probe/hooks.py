"""Wrap the functions of torch that a training loop calls, and turn each call into an event."""

import inspect
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.backward_hooks import BackwardHooks
from amp_zoo.probe.events import Audience, Backward
from amp_zoo.probe.frames import (
    Line,
    Owner,
    calling_file,
    current_frames,
    is_users,
    owner_of,
    users_line,
)
from amp_zoo.probe.module_calls import ModuleCalls
from amp_zoo.probe.patching import Patch, Stock, wrapped
from amp_zoo.probe.recorder import Recorder
from amp_zoo.probe.step_hooks import StepHooks
from amp_zoo.probe.steps import Loop


class Hooks:
    """The wrappers. Each gets torch's own function first, and then that function's arguments.

    Args:
        audience: Takes the events.
        recorder: Follows the modules and ops.
        loop: Counts the steps, and may stop the script.
        is_thorough: Whether to look at everything in every step, at some cost in time.
    """

    def __init__(self, audience: Audience, recorder: Recorder, loop: Loop, is_thorough: bool):
        self._audience, self._recorder, self._loop = audience, recorder, loop
        self._steps = StepHooks(audience, recorder, loop, is_thorough)
        self._backward = BackwardHooks(audience, recorder, loop, self._steps)
        self._open_blocks = 0

    @property
    def passes(self) -> list[Backward]:
        """The latest backward passes of the running step."""
        return self._steps.passes

    def patches(self) -> Iterator[Patch]:
        recorder, hook = self._recorder, self._steps.hook
        modules = ModuleCalls(self._audience, recorder, self._loop)
        yield wrapped(nn.Module, "__call__", modules.call_module)
        yield wrapped(*watching.INDUCTOR_GRAPH, recorder.call_unseen)
        yield wrapped(torch.inference_mode, "__exit__", self._exit_inference_mode)
        yield hook(torch.autocast, "__enter__", self._enter_autocast)
        yield hook(torch.autocast, "__exit__", self._exit_autocast)
        yield hook(torch, "clear_autocast_cache", self._clear_cache)
        yield hook(*watching.AUTOGRAD_ENGINE, self._backward.run)
        yield hook(torch.cuda.CUDAGraph, "replay", self._replay_graph)
        yield from self._steps.patches()
        for owner in (Optimizer, GradScaler):
            yield hook(owner, "state_dict", self._telling("on_saved"))
            yield hook(owner, "load_state_dict", self._telling("on_loaded"))
        for scheduler in _schedulers():
            yield hook(scheduler, "step", self._telling("on_scheduler_step"))
        for name in ("numpy", "tolist"):  # these call no op
            yield hook(Tensor, name, self._read)
        yield hook(torch, "save", self._save)
        yield hook(torch.UntypedStorage, "resize_", self._resize)
        for name in ("memory_allocated", "max_memory_allocated", "max_memory_reserved"):
            yield hook(torch.cuda, name, self._read_memory)
        yield hook(*watching.TRACE_CHECK, self._unrecorded)
        yield hook(Optimizer, "zero_grad", self._unrecorded)
        yield hook(nn.Module, "zero_grad", self._unrecorded)
        yield hook(nn.Module, "load_state_dict", self._unrecorded)
        yield hook(*watching.MODULE_CONVERSION, self._convert_module)
        yield nn.modules.module.register_module_parameter_registration_hook(self._see_weight)
        yield hook(*watching.NEXT_BATCH, self._next_batch)

    def finish(self) -> None:
        """Count an update by hand after the last backward pass."""
        if self._loop.may_update_by_hand:
            with self._recorder.paused():
                self._loop.count_update_by_hand()

    def _telling(self, event: str) -> Stock:
        def handler(stock: Stock, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = stock(owner, *args, **kwargs)
            self._audience.emit(event, owner, users_line())
            return result

        return handler

    def _unrecorded(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Spare a loop over all parameters the recorder's cost."""
        with self._recorder.paused():
            return stock(*args, **kwargs)

    def _exit_inference_mode(self, stock: Stock, /, *args: Any) -> None:
        """Leaving the block puts back whether the thread had a mode, which may have changed."""
        stock(*args)
        if not torch.compiler.is_compiling():
            self._recorder.refresh(is_forced=True)

    def _enter_autocast(self, stock: Stock, block: Any) -> Any:
        recorder, is_enabled = self._recorder, watching.requested_autocast(block) in HALF_DTYPES
        self._loop.uses_autocast |= is_enabled
        if not recorder.is_following:
            return stock(block)
        if self._loop.may_update_by_hand and not (self._open_blocks or recorder.has_seen_a_model):
            self._loop.before_forward(users_line())  # the script may call no module at all
        was_on = recorder.autocast is not None
        result = stock(block)
        recorder.see_autocast(block.device if is_enabled else None)
        self._open_blocks += 1
        if was_on and not is_enabled and self._loop.step == 0 and (line := _line_of(block)):
            self._audience.emit("on_autocast_disabled", line)
        if self._open_blocks == 1:
            self._audience.emit("on_autocast", _line_of(block) or users_line())
        return result

    def _exit_autocast(self, stock: Stock, block: Any, *exception: Any) -> Any:
        result = stock(block, *exception)
        if self._recorder.is_following:
            self._open_blocks = max(self._open_blocks - 1, 0)
            self._recorder.see_autocast()
        return result

    def _clear_cache(self, stock: Stock) -> None:
        """torch calls this too, when the outermost block ends."""
        self._recorder.cache += self._recorder.is_in_own_thread
        stock()

    def _replay_graph(self, stock: Stock, graph: Any) -> None:
        """A captured graph mostly holds the backward pass, so the next step is a new one."""
        self._loop.gradient_calls += 1
        stock(graph)

    def _read(self, stock: Stock, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.is_recording and recorder.is_following and watching.is_plain(tensor):
            recorder.see_read(tensor)
        return stock(tensor, *args, **kwargs)

    def _save(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """A script may save its results, such as embeddings, and never look at them."""
        if self._recorder.is_recording and self._recorder.is_following and args:
            for tensor in filter(watching.is_plain, tensors_in(args[0])):
                self._recorder.see_read(tensor)
        return stock(*args, **kwargs)

    def _resize(self, stock: Stock, storage: Any, size: int) -> Any:
        """FSDP frees a layer's gathered weights in this way, which is no op."""
        recorder = self._recorder
        if recorder.is_recording and size < storage.nbytes():
            with recorder.paused():
                recorder.guarded(recorder.writer.tape.before_free, storage)
        return stock(storage, size)

    def _read_memory(self, stock: Stock, /, *args: Any, **kwargs: Any) -> int:
        if is_users(calling_file()):
            self._audience.emit("on_memory_read", users_line())
        return stock(*args, **kwargs)

    def _convert_module(self, stock: Stock, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            was_half, buffers = _has_half_weights(module), dict(module.named_buffers(recurse=False))
            result = stock(module, *args, **kwargs)
            self._recorder.see_cast(module)
            if not hasattr(module, "running_mean"):  # statistics round as harmlessly as weights
                for name, buffer in module.named_buffers(recurse=False):
                    self._recorder.writer.see_buffer_cast(buffers.get(name), buffer)
            if _has_half_weights(module) and not was_half:
                self._audience.emit("on_cast", module, users_line())
        return result

    def _see_weight(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        is_half = getattr(weight, "dtype", None) in HALF_DTYPES
        if is_half and not (torch.compiler.is_compiling() or _has_half_weights(module)):
            self._audience.emit("on_cast", module, users_line())

    def _next_batch(self, stock: Stock, iterator: Any) -> Any:
        start = time.perf_counter()
        with self._recorder.paused():
            batch = stock(iterator)
        self._audience.emit("on_wait", time.perf_counter() - start)
        return batch


def _has_half_weights(module: nn.Module) -> bool:
    return any(x.dtype in HALF_DTYPES for x in module.parameters(recurse=False))


def _schedulers() -> list[type]:
    """Return torch's scheduler classes that have a `step` of their own."""
    classes = {x for x in vars(lr_scheduler).values() if isinstance(x, type)}
    return [x for x in classes if issubclass(x, lr_scheduler.LRScheduler) and "step" in vars(x)]


def _line_of(block: Any) -> Line | None:
    """Return the line of a block that is being entered, if it is the user's own.

    That is its `with`, or the first decorator of the function that it decorates.
    """
    if function := torch_private.decorated_function(block):
        code = getattr(inspect.unwrap(function), "__code__", None)
        return (
            Line(code.co_filename, code.co_firstlineno)
            if code and is_users(code.co_filename)
            else None
        )
    for frame in current_frames():
        if "_fp32_memberships" in frame.f_code.co_names:  # an fp32 set's
            return None
        if (owner := owner_of(frame.f_code.co_filename)) in (Owner.USER, Owner.LIBRARY):
            return Line(frame.f_code.co_filename, frame.f_lineno) if owner is Owner.USER else None
    return None
