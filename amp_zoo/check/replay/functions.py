"""Record the functions of torch that a script calls between its modules."""

import functools
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from amp_zoo.check.replay.tape import Role
from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import HALF_DTYPES, tensors_in

if TYPE_CHECKING:
    from amp_zoo.check.replay.recorder import Recorder

_WRITES = re.compile(r"[a-z_0-9]*[a-z0-9]_|__i[a-z]+__|__setitem__|__set__")
_NEVER_WRITES = ("__iter__", "__int__", "__index__", "__invert__")
_RANDOM = re.compile(r"rand|dropout|bernoulli|normal_?$|multinomial|gumbel|uniform|rrelu|poisson$")
_READS = ("item", "__float__", "__format__", "isfinite", "isnan", "isinf")


def call_function(recorder: "Recorder", function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call a function of torch, and put it on the tape if a replay would need it."""
    inputs = tensors_in((args, kwargs))
    is_linked = any(x.requires_grad or x in recorder.tape.slots for x in inputs)
    if _writes(name) or kwargs.get("inplace"):
        return _call_writing(recorder, function, args, kwargs, is_linked)
    is_random = _is_random(name)
    random_state = recorder.random_state() if is_random and is_linked else None
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        recorder.failure = error, recorder.new_node(function, (args, kwargs))
        raise
    if name in _READS and inputs[0].numel() == 1 and (slot := recorder.tape.slot_of(inputs[0])):
        recorder.emit("on_read", inputs[0], slot)
    outputs = tensors_in(result)
    is_half = any(x.dtype in HALF_DTYPES for x in outputs)
    if is_random and not any(x.requires_grad for x in outputs):
        return result  # noise is a constant, whichever generator made it
    if outputs and (is_linked or (is_half and inputs)):
        is_gradient = function is torch.autograd.grad
        node = recorder.new_node(
            function, (args, kwargs), Role.GRADIENT if is_gradient else Role.CALL
        )
        node.random_state = random_state
        node.involves_half |= is_half
        recorder.tape.add_results(node, outputs)
    return result


def _call_writing(
    recorder: "Recorder", function: Any, args: Any, kwargs: Any, is_linked: bool
) -> Any:
    """Run an in-place op. One that updates a weight or an average is no part of a pass."""
    target = args[0] if args else None
    if not (is_linked and isinstance(target, Tensor)) or isinstance(target, nn.Parameter):
        return function(*args, **kwargs)
    if not torch.is_grad_enabled() and target not in recorder.tape.slots:
        return function(*args, **kwargs)
    node = recorder.new_node(function, (args, kwargs), Role.WRITE, copies=lambda x: x is target)
    node.random_state = recorder.random_state() if _is_random(function.__name__) else None
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        recorder.failure = error, node
        raise
    base = torch_private.view_base(target)
    if base is not target and base in recorder.tape.slots:  # so the write is among its ancestors
        recorder.tape.add_results(node, [target])
        recorder.tape.add_results(recorder.new_node(first_of, ((base, target), {})), [base])
    recorder.tape.add_results(node, [target])
    return result


@functools.cache
def _writes(name: str) -> bool:
    return _WRITES.fullmatch(name) is not None and name not in _NEVER_WRITES


@functools.cache
def _is_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def first_of(tensor: Tensor, *others: Tensor) -> Tensor:
    return tensor
