"""Count the bytes that autograd saves for backward on any device, and a GPU's peak."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private import view_base


class SavedBytes:
    """The most that one graph held. Autocast's half copies of the weights are counted apart."""

    def __init__(self, model: nn.Module) -> None:
        self.activations = self.weight_copies = 0
        state = itertools.chain(model.parameters(), model.buffers())
        self._state = {tensor.untyped_storage().data_ptr() for tensor in state}
        self._frozen_shapes = {p.shape for p in model.parameters() if not p.requires_grad}
        self._activations: dict[int, int] = {}  # storage address -> bytes
        self._weight_copies: dict[int, int] = {}

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    @torch.compiler.disable
    def _pack(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._state:
                is_copy = self._is_weight_copy(view_base(tensor))
                sizes = self._weight_copies if is_copy else self._activations
                sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    @torch.compiler.disable
    def _unpack(self, tensor: Tensor) -> Tensor:
        """Backward has begun, so this graph is complete."""
        self.activations = max(self.activations, sum(self._activations.values()))
        self.weight_copies = max(self.weight_copies, sum(self._weight_copies.values()))
        self._activations.clear()
        self._weight_copies.clear()
        return tensor

    def _is_weight_copy(self, tensor: Tensor) -> bool:
        if tensor.dtype not in HALF_DTYPES:
            return False
        if tensor.grad_fn is None:  # the copy of a frozen weight has no history to go by
            return tensor.shape in self._frozen_shapes
        source = getattr(tensor.grad_fn.next_functions[0][0], "variable", None)
        return tensor.grad_fn.name() == "ToCopyBackward0" and isinstance(source, nn.Parameter)


class PeakMemory:
    """The most that a run has allocated on its GPU. On other devices it is None."""

    def __init__(self, device: torch.device, so_far: int | None = None) -> None:
        self._device, self._so_far = device, so_far or 0
        self._reset()

    def bytes(self) -> int | None:
        if self._device.type != "cuda":
            return None
        return max(self._so_far, torch.cuda.max_memory_allocated(self._device))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For an fp32 pass, which would hide what AMP saves."""
        self._so_far = self.bytes() or 0
        yield
        self._reset()

    def _reset(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
