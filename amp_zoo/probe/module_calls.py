"""Wrap every module's call: tell the rules of each forward pass, and mark it on the tape."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors, named_leaves, tensors_in
from amp_zoo.precision.torch_private import watching
from amp_zoo.precision.torch_private.watching import is_plain
from amp_zoo.probe.events import Audience, Forward
from amp_zoo.probe.frames import UNKNOWN, running_lines
from amp_zoo.probe.module_facts import ModuleFacts
from amp_zoo.probe.recorder import CALLS_ON_THE_TAPE, AwaitedOutput, Recorder
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.steps import Loop
from amp_zoo.probe.tape import Block, Mark, OuterCall, View


class ModuleCalls:
    """Stands in for `nn.Module.__call__`, and keeps the recorder's state of the running pass."""

    def __init__(self, audience: Audience, recorder: Recorder, loop: Loop) -> None:
        self._audience, self._recorder, self._loop = audience, recorder, loop
        self._skips_modules = False  # the inner ones, in a pass that nothing looks into

    def call_module(self, stock: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Answer `nn.Module.__call__`."""
        if torch.compiler.is_compiling() or self._skips_modules or torch.jit.is_tracing():
            return stock(module, *args, **kwargs)
        if (forward := self._enter(module, args, kwargs)) is None:
            return stock(module, *args, **kwargs)
        try:
            result = stock(module, *args, **kwargs)
        except BaseException:
            self._leave(module, forward, None, has_raised=True)
            raise
        return self._leave(module, forward, result)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Forward | bool | None:
        """Return the `Forward` of an outermost call, True for an inner one, or None for others."""
        recorder = self._recorder
        if not recorder.is_following:
            self._see_other_thread(module)
            if not recorder.is_following:
                return None
        if recorder.sites.depth or torch_private.IN_BACKWARD:
            recorder.sites.enter(name := recorder.names.learn(module))
            if recorder.is_recording and name:
                self._mark_module("enter", name, args[:1])
            return True
        if not self._audience.is_listening:
            return None
        with recorder.paused():
            inputs = [x for x in tensors_in((args, kwargs)) if is_plain(x)]
            forward = self._begin_forward(module, inputs)
        recorder.forward = forward
        self._skips_modules = not (recorder.is_recording or recorder.see_output)
        recorder.refresh()
        return forward

    def _see_other_thread(self, module: nn.Module) -> None:
        """Follow a thread that runs the first model. A loader's transforms have no weights."""
        recorder = self._recorder
        is_first = not any(x.device_type for x in list(recorder.module_facts.values()))
        is_elsewhere = recorder.is_started and not recorder.is_in_own_thread
        has_weights = next(module.parameters(), None) is not None
        if is_first and is_elsewhere and has_weights and self._audience.is_listening:
            recorder.start()

    def _begin_forward(self, module: nn.Module, inputs: list[Tensor]) -> Forward:
        recorder = self._recorder
        name = recorder.names.learn(module)
        recorder.in_optimizer = False  # a step that raised never ended
        if (facts := recorder.module_facts.get(module)) is None:
            facts = recorder.module_facts[module] = ModuleFacts.of(module)
            # Their loading is no part of a pass.
            for weight in filter(is_plain, module.parameters()):
                recorder.writer.tape.forget(weight)
                recorder.writer.twins.forget(weight)
        recorder.device_type = facts.device_type or recorder.device_type
        recorder.see_autocast()
        recorder.count_call()
        line, caller = running_lines()
        call = OuterCall(name, caller or line or UNKNOWN, recorder.autocast is not None)
        forward = Forward(
            module, call, facts.signature, inputs, torch.is_grad_enabled(), facts.has_half_weights
        )
        forward.is_half = call.in_autocast or facts.has_half_weights or _has_half(inputs)
        forward.blocks_entered = recorder.blocks_entered
        if forward.has_weights:
            recorder.has_seen_a_model = True
            self._loop.before_forward(call.line)
        self._audience.emit("before_forward", forward)
        recorder.sites.enter(name)
        recorder.writer.outer, recorder.looks_inside = call, facts.has_half_buffers
        if recorder.is_recording:
            forward.is_recorded = True
            views = [recorder.writer.tape.view_of(x) for x in inputs]
            recorder.writer.tape.items.append(
                Mark("enter", name or "", views, call, is_outermost=True)
            )
        return forward

    @torch.compiler.disable
    def _leave(
        self, module: nn.Module, forward: Forward | bool, result: Any, has_raised: bool = False
    ) -> Any:
        recorder = self._recorder
        recorder.sites.leave()
        if recorder.is_recording and (name := recorder.names.learn(module)) and not has_raised:
            self._mark_module("leave", name, result)
        if recorder.see_output is not None and not (has_raised or torch_private.IN_BACKWARD):
            with recorder.paused():
                recorder.see_output(module, result)
        if not isinstance(forward, Forward):
            return result
        recorder.forward, recorder.looks_inside, self._skips_modules = None, False, False
        # An earlier call without gradients from the same line would only keep its batch alive.
        others = [x for x in recorder.forwards if x.has_graph or x.call.line != forward.call.line]
        recorder.forwards = [*others[1 - CALLS_ON_THE_TAPE :], forward]
        if not has_raised:
            with recorder.paused():
                result = self._end_forward(forward, result)
        recorder.writer.outer = None
        recorder.refresh()
        return result

    def _end_forward(self, forward: Forward, result: Any) -> Any:
        recorder = self._recorder
        outputs = {
            path: x for path, x in named_leaves(f"{forward.name}'s output", result) if is_plain(x)
        }
        forward.outputs = outputs
        forward.has_graph = any(x.requires_grad for x in outputs.values())
        forward.is_half |= forward.blocks_entered != recorder.blocks_entered
        forward.is_half |= _has_half(list(outputs.values()))
        if forward.is_recorded:
            recorder.guarded(self._mark_outputs, forward)
        self._audience.emit("after_forward", forward)
        mended = {id(outputs[path]): x for path, x in forward.mended.items()}
        forward.end()
        if not mended:
            return result
        return map_tensors(
            lambda x: self._replace(x, mended[id(x)]) if id(x) in mended else x, result
        )

    def _mark_outputs(self, forward: Forward) -> None:
        recorder = self._recorder
        items = recorder.writer.tape.items
        with torch.no_grad():
            marks = [recorder.writer.mark("output", name, x) for name, x in forward.outputs.items()]
        forward.recording = functools.cache(functools.partial(Recording.of, items, marks))
        for node in {x.grad_fn for x in forward.outputs.values() if x.grad_fn is not None}:
            recorder.awaited.add(awaited := AwaitedOutput(forward.call, weakref.ref(recorder)))
            node.register_prehook(awaited.see_backward)

    def _replace(self, output: Tensor, values: Tensor) -> Tensor:
        """Return a tensor that has an output's place in the graph, and other values."""
        recorder = self._recorder
        replacement = output.to(values.dtype, copy=True)
        replacement.data.copy_(values)
        recorder.writer.tape.add_input(replacement)
        return replacement

    def _mark_module(self, kind: Any, name: str, value: Any) -> None:
        recorder = self._recorder
        tape = recorder.writer.tape
        if recorder.writer.outer and not torch_private.IN_BACKWARD:
            tensors = (x for x in tensors_in(value) if is_plain(x))
            views = [View.of(x, tape.block_of(x) or Block.like(x)) for x in tensors]
            tape.items.append(Mark(kind, name, views, recorder.writer.outer))


def _has_half(tensors: list[Tensor]) -> bool:
    return any(x.dtype in HALF_DTYPES for x in tensors)


watching.never_compile_on_its_own(ModuleCalls.call_module)
