"""Save what a pass can change, and put back what it did change."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision.random_state import saved_generator, saved_global_generators
from amp_zoo.precision.tensors import is_dense

_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_CONTAINER_DEPTH = 3
_NOT_RESTORED = "_fp32_memberships"  # an fp32 set removes this itself


class Snapshot:
    """The state of some modules, tensors and random generators, which `restore()` puts back.

    Weights are not copied, which would double the memory. Whoever runs the ops must call
    `save_values` before one of them writes into a tensor.
    """

    def __init__(self) -> None:
        self._restorers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay theirs
        self._saved_views: set[tuple[Any, ...]] = set()

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._seen

    def add_global_generators(self, device: torch.device) -> None:
        self._restorers += saved_global_generators(device)

    def add(self, value: Any, depth: int = _CONTAINER_DEPTH) -> None:
        """Add a module, tensor, random generator or container, with what it holds."""
        if id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, _CONTAINERS) and depth:
            self._seen[id(value)] = value
            self._later(_restore_container, value, _contents(value))
            self._add_all(value.values() if isinstance(value, dict) else value, depth - 1)
        elif restore := saved_generator(value):
            self._restorers.append(restore)

    def save_values(self, tensor: Tensor) -> None:
        """Copy the values of a tensor that is about to be written, unless that has been done."""
        if not is_dense(tensor) or tensor.is_inference() or tensor.is_meta:
            return
        view = (
            id(tensor.untyped_storage()),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        if view not in self._saved_views:
            self._saved_views.add(view)
            # `.data` has its own version counter, so a graph that the user holds stays valid.
            self._later(_restore_values, tensor.data, tensor.data.clone())

    def restore(self) -> None:
        """Undo all changes. If one cannot be undone, warn, and go on with the rest."""
        failures = []
        for restorer in reversed(self._restorers):  # of two overlapping copies, the older wins
            try:
                restorer()
            except Exception as error:
                failures.append(error)
        if failures:
            message = f"diagnose could not undo {len(failures)} of loss_fn's changes: {failures[0]}"
            warnings.warn(message, stacklevel=2)

    def _later(self, function: Callable[..., Any], *args: Any) -> None:
        self._restorers.append(functools.partial(function, *args))

    def _add_all(self, values: Iterable[Any], depth: int) -> None:
        for value in list(values):
            if not isinstance(value, str | int | float):
                self.add(value, depth)

    def _add_module(self, module: nn.Module) -> None:
        self._seen[id(module)] = module
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            return  # its first call changes its class, which cannot be undone
        attributes = {k: x for k, x in vars(module).items() if k != _NOT_RESTORED}
        self._later(_restore_attributes, module, attributes)
        # The tables of hooks, parameters and buffers are among the attributes, as are caches.
        self._add_all(attributes.values(), _CONTAINER_DEPTH)
        self._add_all([*module.children(), *module.parameters(recurse=False)], 0)
        for buffer in module.buffers(recurse=False):
            self.add(buffer)
            self.save_values(buffer)  # BatchNorm writes its statistics without declaring it

    def _add_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = tensor
        if is_dense(tensor) and tensor.is_leaf and not tensor.is_inference():
            self._later(_restore_tensor, tensor, tensor.data, tensor.requires_grad, tensor.grad)


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if not torch.equal(tensor, values):
        tensor.copy_(values)


def _restore_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf:  # an in-place op has attached it to a graph
        tensor.detach_()
    is_same = tensor.untyped_storage() is data.untyped_storage() and tensor.shape == data.shape
    if not is_same:
        tensor.data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad


def _restore_attributes(module: nn.Module, saved: dict[str, Any]) -> None:
    attributes = vars(module)
    for name in attributes.keys() - saved.keys() - {_NOT_RESTORED}:
        del attributes[name]
    attributes.update(saved)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _restore_container(container: Any, saved: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(saved) and all(x is y for x, y in zip(now, saved, strict=True)):
        return
    # The built-in type's own methods work even where a subclass, like a frozen dict, refuses.
    builtin: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    builtin.clear(container)
    if isinstance(container, dict):
        for key, value in zip(saved[::2], saved[1::2], strict=True):
            builtin.__setitem__(container, key, value)
    else:
        (builtin.update if builtin is set else builtin.extend)(container, saved)
