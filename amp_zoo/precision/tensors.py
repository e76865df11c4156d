"""Walk the tensors inside nested batches, arguments and outputs."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
_STRIDED = torch.strided


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in lists, tuples, dicts and dataclasses.

    A container in which nothing changes is returned itself, so a callee can still fill it.
    """
    if isinstance(value, Tensor):
        return function(value)
    if value is None:  # torch 2.11 cannot compile the question whether None is a dataclass
        return value
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _map_members(function, value, dict(value), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _map_members(function, value, fields, object.__setattr__)
    return value


def _map_members(
    function: Callable[[Tensor], Tensor],
    container: Any,
    members: dict[Any, Any],
    assign: Callable[[Any, Any, Any], None],
) -> Any:
    result = container
    for key, old in members.items():
        if (new := map_tensors(function, old)) is not old:
            result = copy.copy(container) if result is container else result
            assign(result, key, new)
    return result


def upcast(value: Any) -> Any:
    """Return `value` with its half tensors in fp32."""
    return map_tensors(lambda x: x.float() if x.dtype in HALF_DTYPES else x, value)


def tensors_in(value: Any) -> list[Tensor]:
    """Return all tensors in lists, tuples, dicts and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    members: Iterable[Any] = ()
    if isinstance(value, list | tuple):
        members = value
    elif isinstance(value, dict | MutableMapping):
        members = value.values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for member in members for tensor in tensors_in(member)]


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what lists, dicts and dataclasses hold, with names like "output[0].boxes"."""
    if isinstance(value, list) and value and all(isinstance(x, int | float) for x in value):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_leaves(f"{name}.{key}", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_leaves(f"{name}[{index}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
        yield from named_leaves(name, fields)
    else:
        yield name, value


def spaced_sample(tensor: Tensor, count: int) -> Tensor:
    """Return a copy of about `count` evenly spaced values, or of all if there are fewer."""
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // count | 1].clone()  # an odd step, or it might see only one column


def stored_values(tensor: Tensor) -> Tensor:
    """Return a dense tensor itself, or the values that a sparse one holds."""
    if tensor.layout == torch.strided:
        return tensor
    return tensor.to_sparse_coo().coalesce().values()


def model_device(model: torch.nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.get_default_device())


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is _STRIDED and not tensor.is_nested
