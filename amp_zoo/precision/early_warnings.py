"""Warn before the first NaN that a module's fp16 output is growing towards the limit."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import tensors_in

_FP16_MAX = torch.finfo(torch.float16).max
_LOW_HEADROOM = 8  # the factor by which a value can still grow in fp16
_WATCHED_HEADROOM = 256  # below this, a module whose values grow is measured in every step
_GROWTH = 2


class Headroom:
    """Follows how near the modules' fp16 outputs are to overflowing.

    Args:
        period: All modules are measured in one step of so many.
        name_of: Names a module, for the warning.
    """

    def __init__(self, period: int, name_of: Callable[[nn.Module], str]) -> None:
        self._period, self._name_of = period, name_of
        self._first_peaks: dict[int, float] = {}  # by the module's id
        self._growing: set[int] = set()
        self._peaks: list[tuple[nn.Module, Tensor]] = []
        self._step = 0
        self._is_full_step = self._has_warned = False

    def begin_step(self, step: int) -> bool:
        """Return whether `see` wants the outputs of this step."""
        self._step = step
        self._is_full_step = step % self._period == 0 or step in (1, 3)
        return not self._has_warned and (self._is_full_step or bool(self._growing))

    def see(self, module: nn.Module, output: Any) -> None:
        """Measure a module's output, without waiting for the device."""
        if self._is_full_step or id(module) in self._growing:
            for tensor in tensors_in(output):
                if _is_measurable(tensor):
                    self._peaks.append((module, torch.stack(torch.aminmax(tensor.detach()))))

    def warning(self) -> str | None:
        """End a step, and return a warning if an output has grown to near fp16's limit."""
        measured, self._peaks = self._peaks, []
        if not measured:
            return None
        ends = torch.stack([x.to(measured[0][1].device) for _, x in measured]).abs().amax(1)
        peaks: dict[nn.Module, float] = {}
        for (module, _), peak in zip(measured, ends.tolist(), strict=True):
            if math.isnan(peak):  # it is too late for a warning
                return None
            if peak < _FP16_MAX:  # a mask is filled with the limit itself, or with -inf
                peaks[module] = max(peak, peaks.get(module, 0.0))
        self._growing = set()
        for module, peak in peaks.items():
            first = self._first_peaks.get(id(module), peak)
            # Batches differ, so the start is the larger of the first two.
            first = self._first_peaks[id(module)] = max(first, peak) if self._step < 2 else first
            if peak >= _GROWTH * first and peak * _WATCHED_HEADROOM > _FP16_MAX:
                self._growing.add(id(module))
                if peak * _LOW_HEADROOM > _FP16_MAX:
                    self._has_warned = True
                    return (
                        f"The headroom of {self._name_of(module)} is shrinking: its fp16 output "
                        f"has grown from {first:.3g} to {peak:.3g}, and overflows at "
                        f"{_FP16_MAX:g}. Keep it in fp32, use bf16, or find out why it grows."
                    )
        return None


def _is_measurable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if tensor.dtype != torch.float16 or not is_dense or tensor.is_meta:
        return False
    return tensor.numel() > 0 and not torch_private.is_transformed(tensor)
