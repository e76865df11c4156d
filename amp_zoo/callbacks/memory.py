"""Measure memory: the bytes that autograd saves for backward on any device, and a GPU's peak."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_zoo.engine.callback import Callback, Run
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.tensors import HALF_DTYPES
from amp_zoo.precision.torch_private import saved_for_backward, view_base
from amp_zoo.probe.graph import nodes_of


class Memory(Callback):
    """Fills the summary's `activation_bytes`, `weight_copy_bytes` and `peak_memory_bytes`.

    The first two are those of the largest graph in the first step of a stage.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._measured_stage: str | None = None
        self._is_measuring = False
        self._earlier_peak = 0

    def on_start(self, run: Run) -> None:
        self._earlier_peak = run.state.peak_memory_bytes or 0
        self._reset_peak()

    def before_step(self, run: Run, batches: Sequence[Any], progress: Progress) -> None:
        self._is_measuring = progress.stage != self._measured_stage
        self._measured_stage = progress.stage

    def before_backward(self, run: Run, loss: Tensor) -> None:
        if self._is_measuring:
            saved, state = saved_bytes(loss, run.task), run.state
            state.activation_bytes = max(state.activation_bytes or 0, saved.activations)
            state.weight_copy_bytes = max(state.weight_copy_bytes or 0, saved.weight_copies)

    def before_save(self, run: Run) -> None:
        run.state.peak_memory_bytes = self._peak()

    @contextlib.contextmanager
    def peak_ignored(self) -> Iterator[None]:
        """Leave a block out of the peak. An extra pass in fp32 would hide what AMP saves."""
        self._earlier_peak = self._peak() or 0
        yield
        self._reset_peak()

    def _peak(self) -> int | None:
        if self._device.type != "cuda":
            return None
        return max(self._earlier_peak, torch.cuda.max_memory_allocated(self._device))

    def _reset_peak(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)


class SavedBytes(NamedTuple):
    activations: int
    weight_copies: int  # autocast's half copies of the weights


def saved_bytes(loss: Tensor, model: nn.Module) -> SavedBytes:
    """Count the bytes that the graph of `loss` holds, besides the model's weights and buffers."""
    state = itertools.chain(model.parameters(), model.buffers())
    counted = {x.untyped_storage().data_ptr() for x in state if x.layout == torch.strided}
    frozen_shapes = {x.shape for x in model.parameters() if not x.requires_grad}
    activations = weight_copies = 0
    for tensor in _saved_tensors(loss):
        storage = tensor.untyped_storage()
        if storage.data_ptr() in counted:
            continue
        counted.add(storage.data_ptr())
        if _is_weight_copy(view_base(tensor), frozen_shapes):
            weight_copies += storage.nbytes()
        else:
            activations += storage.nbytes()
    return SavedBytes(activations, weight_copies)


def _saved_tensors(loss: Tensor) -> Iterator[Tensor]:
    """Yield the tensors that are saved anywhere in the graph of `loss`.

    Saved-tensor hooks would show them too, but `torch.func` refuses to run under those.
    """
    for node in nodes_of([loss]):
        yield from filter(_has_memory, saved_for_backward(node))


def _has_memory(tensor: Tensor) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # it is sparse, a wrapper, or one of forward-mode AD's symbolic zeros
        return False


def _is_weight_copy(tensor: Tensor, frozen_shapes: set[torch.Size]) -> bool:
    if tensor.dtype not in HALF_DTYPES:
        return False
    if tensor.grad_fn is None:  # the copy of a frozen weight has no graph to go by
        return tensor.shape in frozen_shapes
    if tensor.grad_fn.name() != "ToCopyBackward0":
        return False
    return isinstance(getattr(tensor.grad_fn.next_functions[0][0], "variable", None), nn.Parameter)
