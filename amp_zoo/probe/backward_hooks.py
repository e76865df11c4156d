"""Turn each `backward()` into events, and mark its loss and its gradients on the tape."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe import graph
from amp_zoo.probe.events import Audience, Backward
from amp_zoo.probe.frames import Line, users_frames, users_line
from amp_zoo.probe.patching import Stock
from amp_zoo.probe.recorder import Recorder
from amp_zoo.probe.recording import Recording
from amp_zoo.probe.step_hooks import StepHooks
from amp_zoo.probe.steps import Loop
from amp_zoo.probe.tape import Mark, View

_MEASURED_CALLS = 4  # of backward() from each new line, whatever the step


class BackwardHooks:
    """Answers autograd's engine, through which `backward()` and `autograd.grad` go."""

    def __init__(self, audience: Audience, recorder: Recorder, loop: Loop, steps: StepHooks):
        self._audience, self._recorder, self._loop, self._steps = audience, recorder, loop, steps
        self._calls: dict[Line, int] = {}
        self._marks: list[Mark] | None = None  # of the pass that is running, if it is recorded
        self._weight_names: dict[int, str] = {}
        self._inner_passes: set[bool] = set()  # since the last one, whether they were scaled

    def run(self, stock: Stock, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, outputs, gradients, *args, **kwargs)
        retains_graph, _, inputs = args[:3]
        accumulates, has_tensors = kwargs["accumulate_grad"], all(map(torch.is_tensor, outputs))
        if torch_private.IN_BACKWARD:  # as under reentrant checkpointing
            is_marked = accumulates and has_tensors and self._marks is not None
            with self._marking_gradients(graph.leaf_nodes_of(outputs) if is_marked else []):
                return call()
        self._recorder.retains_graph = bool(retains_graph)
        # A loop may take its weights' gradients from autograd.grad, and assign them itself.
        is_for_weights = len(inputs) > 1 and all(isinstance(x, nn.Parameter) for x in inputs)
        if not self._recorder.has_seen_a_model:  # it fits plain tensors
            is_for_weights = bool(inputs) and all(getattr(x, "is_leaf", False) for x in inputs)
        if not (has_tensors and (accumulates or (is_for_weights and not retains_graph))):
            return self._run_inner_pass(call, outputs if has_tensors else ())
        return self._run_training_pass(call, outputs, gradients, None if accumulates else inputs)

    def _run_inner_pass(self, call: Any, outputs: Any) -> Any:
        """Run an `autograd.grad` whose results are values of the forward pass, as in a penalty."""
        self._loop.gradient_calls += 1
        scalings = graph.scalings_in(outputs)[1] if self._loop.uses_scaler else []
        self._inner_passes.add(bool(scalings))
        result = call()
        if scalings:
            gradients = [x for x in result if x is not None]
            self._audience.emit("on_scaled_gradients", gradients, scalings[0].scale, users_line())
        return result

    def _run_training_pass(
        self, call: Any, outputs: Any, gradients: Any, weights: Sequence[Tensor] | None
    ) -> Any:
        recorder, loop = self._recorder, self._loop
        with recorder.paused(), torch.no_grad():
            is_after_update = loop.may_update_by_hand and loop.count_update_by_hand()
            loop.before_backward()
            is_recorded = recorder.is_recording and recorder.is_in_own_thread
            if not recorder.is_in_own_thread and not recorder.sites.depth:
                recorder.start()
            backward, nodes = self._describe(outputs, gradients, is_recorded)
            if weights is not None:
                backward.leaves = None
            if loop.may_update_by_hand:
                loop.remember_weights(weights or [x.variable for x in nodes])
            self._steps.passes.append(backward)
            self._audience.emit("before_backward", backward)
        try:
            with self._marking_gradients(nodes if is_recorded and weights is None else []):
                result = call() if is_recorded else self._unrecorded(call)
            for weight, gradient in zip(weights or (), result or (), strict=False):
                self._mark_gradient(weight, (gradient,))
        finally:
            self._marks, self._weight_names = None, {}
        if is_recorded:
            recorder.see_gradients(x.variable.grad for x in nodes)
        self._audience.emit("after_backward", backward)
        self._steps.after_backward(is_after_update)
        return result

    def _unrecorded(self, call: Any) -> Any:
        with self._recorder.paused():
            return call()

    def _describe(self, outputs: Any, gradients: Any, is_recorded: bool) -> tuple[Backward, Any]:
        """Return the event, and if they are needed the nodes that write a `.grad`."""
        recorder, loop, line = self._recorder, self._loop, users_line()
        calls = self._calls[line] = self._calls.get(line, 0) + 1
        counts, scalings = graph.scalings_in(outputs) if loop.uses_scaler else ({0}, [])
        scale = scalings[0].scale if scalings else 1.0
        pairs = [(x, g) for x, g in zip(outputs, gradients, strict=True) if g is not None]
        pairs = [(watching.local_values(x), watching.local_values(g)) for x, g in pairs]
        value = sum(float((x.float() * g).sum()) for x, g in pairs)
        is_finite = math.isfinite(value)
        if scalings and not is_finite:  # a half loss can overflow by the scale alone
            is_finite = 0 not in counts and all(x.loss.isfinite().all() for x in scalings)
        if not is_finite:
            loop.not_finite_step = loop.step
        is_measured = loop.is_measured_step or calls <= _MEASURED_CALLS
        is_walked = is_measured or is_recorded or loop.may_update_by_hand
        nodes = graph.leaf_nodes_of(outputs) if is_walked else []
        forwards, recorder.forwards = recorder.forwards, []
        models = {(x.signature, x.is_half) for x in forwards if x.has_graph and x.has_weights}
        places = tuple((x.f_code.co_filename, x.f_lineno) for x in users_frames()[:2])
        factors = []
        if is_measured and 0 in counts and loop.uses_scaler:
            factors = [
                *graph.last_factors(outputs),
                *(float(g) for _, g in pairs if g.numel() == 1),
            ]
        backward = Backward(
            line,
            kind=(places, frozenset(models), bool(self._inner_passes)),
            value=value / scale if scale else math.nan,
            is_finite=is_finite,
            scalings=counts,
            scale=scale,
            factors=factors,
            autocast=recorder.autocast,
            leaves=[x.variable for x in nodes] if is_measured else None,
            forwards=forwards,
            has_scaled_gradients_inside=True in self._inner_passes,
        )
        self._inner_passes = set()
        if is_recorded:
            losses = [x.loss for x in scalings] if counts == {1} else [x for x, _ in pairs]
            recorder.guarded(self._begin_marks, backward, losses, [g for _, g in pairs])
        return backward, nodes

    def _begin_marks(self, backward: Backward, losses: list[Tensor], seeds: list[Tensor]) -> None:
        writer = self._recorder.writer
        tape, items = writer.tape, writer.tape.items
        backward.recorded_loss = sum(float(x.float().sum()) for x in losses)
        marks = self._marks = [writer.mark("loss", "loss", x) for x in losses]
        for mark in marks:
            if not mark.reads[0].is_computed:
                mark.reads[0].unseen = mark.reads[0].unseen or "its forward pass was not recorded"
        marks.append(Mark("seed", "", [View.of(x, tape.add_input(x)) for x in seeds]))
        items.append(marks[-1])
        for block in marks[-1].reads:  # so that all that follows from them is recorded
            block.is_computed = block.is_gradient = True
        backward.recording = functools.cache(
            functools.partial(Recording.of, items, marks, backward.scale)
        )

    def _marking_gradients(self, nodes: list[Any]) -> contextlib.ExitStack:
        """Mark each gradient as it arrives, before it is accumulated or sent to other ranks."""
        hooks = contextlib.ExitStack()
        for node in nodes:
            hook = functools.partial(self._mark_gradient, node.variable)
            hooks.enter_context(node.register_prehook(hook))
        return hooks

    def _mark_gradient(self, weight: Tensor, gradients: Sequence[Tensor | None]) -> None:
        if self._marks is None or gradients[0] is None:
            return
        recorder, gradient = self._recorder, watching.local_values(gradients[0])
        with recorder.paused(), torch.no_grad():
            mark = recorder.guarded(recorder.writer.mark, "gradient", self._name(weight), gradient)
        self._marks += [mark] if mark else []

    def _name(self, weight: Tensor) -> str:
        """Return a name like "model.head.bias". FSDP's gathered weights have only their layer's."""
        if not self._weight_names:
            for name, _, module, _ in self._recorder.names.variables():
                self._weight_names |= {id(x): path for path, x in module.named_parameters(name)}
        if id(weight) not in self._weight_names:
            self._weight_names[id(weight)] = f"tensor {len(self._weight_names)}"
        return self._weight_names[id(weight)]
