"""The precisions, and what each means on a device."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.devices import is_ampere_or_later, supports_bf16
from amp_zoo.precision.fp32_set import Fp32Set, idle_warning, match_modules
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors
from amp_zoo.precision.tf32 import tf32_allowed
from amp_zoo.precision.torch_private import compiler_set_for_fp32_sets

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Precision:
    """What a value of `precision=` turns on."""

    autocast_dtype: torch.dtype | None = None
    scales_loss: bool = False
    uses_task_fp32_set: bool = True
    half_weights: bool = False
    tf32: bool = False
    nudges_weights: bool = False

    @property
    def half_dtype(self) -> torch.dtype | None:
        return torch.float16 if self.half_weights else self.autocast_dtype


PRECISIONS = {
    "fp32": Precision(),
    "tf32": Precision(tf32=True),
    "amp": Precision(torch.float16, scales_loss=True),
    "amp_bf16": Precision(torch.bfloat16),
    "amp_naive": Precision(torch.float16, scales_loss=True, uses_task_fp32_set=False),
    "half": Precision(half_weights=True),
    "fp32_nudged": Precision(nudges_weights=True),
}


def require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse an autocast dtype that the device lacks, where torch would warn and run fp32."""
    if dtype not in HALF_DTYPES:
        raise UserError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype}.")
    if not torch.amp.is_autocast_available(device.type):
        raise UserError(f"torch has no autocast on {device.type}. Use precision=fp32.")
    if dtype == torch.bfloat16 and not supports_bf16(device):
        raise UserError("bf16 needs a GPU of compute capability 8.0 or more. Use precision=amp.")


class Policy:
    """Applies one precision on one device: autocast, the fp32 set, TF32 and the emulation."""

    def __init__(
        self, name: str, device: torch.device, backend: str = "auto", keep_fp32: Sequence[str] = ()
    ) -> None:
        self.name, self.device, self.precision = name, device, PRECISIONS[name]
        if self.precision.tf32 and not is_ampere_or_later(device):
            raise UserError(
                f"precision=tf32 needs a CUDA GPU of compute capability 8.0 or more, and {device} "
                "is none. Use precision=fp32."
            )
        if self.precision.autocast_dtype:
            require_dtype(device, self.precision.autocast_dtype)
        if backend == "emulated" and device.type != "cpu":
            raise UserError("precision.backend=emulated runs on a CPU only. Add device=cpu.")
        emulated = device.type == "cpu" and backend != "native" and self.precision.half_dtype
        self.backend = "emulated" if emulated else "native"
        self.keep_fp32: list[str] = []  # the set in force, known once the policy is applied
        self.extra_fp32 = list(keep_fp32)  # the user's, and what repairs added
        self._fp32_sets: list[Fp32Set] = []
        self._caches_weights = weight_cache_keeps_gradients()

    @contextlib.contextmanager
    def applied_to(self, model: nn.Module, task_fp32_set: Sequence[str]) -> Iterator[None]:
        """Move `model` to the device, and set the process up for it until the block ends."""
        match_modules(model, [*task_fp32_set, *self.extra_fp32])  # an error in every precision
        from_task = task_fp32_set if self.precision.uses_task_fp32_set else ()
        self.keep_fp32 = list(dict.fromkeys([*from_task, *self.extra_fp32]))
        model.to(self.device)
        if self.precision.half_weights:
            model.half()
            self.keep_fp32 = []
            if self.extra_fp32:
                log.warning("precision=half casts every module: precision.keep_fp32 is ignored.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(tf32_allowed(self.precision.tf32))
            stack.enter_context(compiler_set_for_fp32_sets())
            stack.enter_context(emulation.switched(self.backend == "emulated"))
            if self.device.index is not None and self.device.type != "cpu":
                stack.enter_context(torch.accelerator.device_index(self.device.index))
            self._model = model
            self._fp32_sets = [Fp32Set(model, self.keep_fp32, self.device.type)]
            try:
                yield
            finally:
                for fp32_set in self._fp32_sets:
                    fp32_set.remove()

    def keep_in_fp32(self, patterns: Sequence[str]) -> None:
        """Extend the set while the policy is applied."""
        self._fp32_sets.append(Fp32Set(self._model, patterns, self.device.type))
        self.keep_fp32 += patterns
        self.extra_fp32 += patterns

    def autocast(self) -> torch.autocast:
        """Return the autocast block for a forward pass. Without a half dtype it is disabled."""
        dtype = self.precision.autocast_dtype
        return torch.autocast(
            self.device.type, dtype, enabled=dtype is not None, cache_enabled=self._caches_weights
        )

    def to_device(self, batch: Any) -> Any:
        """Move a batch to the device. From pinned memory, the host does not wait for the copy."""
        on_gpu = self.device.type == "cuda"
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=on_gpu), batch)

    def cast_inputs(self, batch: Any, network_inputs: Sequence[str] | None = None) -> Any:
        """Cast a batch's network inputs to fp16 for `precision=half`. All others leave them."""
        if not self.precision.half_weights:
            return batch
        if network_inputs is None:
            return _halved(batch)
        return {**batch, **{key: _halved(batch[key]) for key in network_inputs if key in batch}}

    def warn_of_idle_patterns(self) -> None:
        """Warn of each pattern in the fp32 set whose modules have not been called."""
        for pattern in self._fp32_sets[0].never_ran():
            # A task's own set also names modules that only some of its configs use.
            level = logging.WARNING if pattern in self.extra_fp32 else logging.DEBUG
            log.log(level, idle_warning(pattern))


def weight_cache_keeps_gradients() -> bool:
    """Return whether this torch can be trusted with autocast's cache of half weights.

    In some versions, a weight that is first cast under `no_grad` is cached without its graph. It
    then gets no gradient in that block, as when a network labels a batch and then learns from it.
    """
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.ones(1, 1, device="cpu", requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
            with torch.no_grad():
                weight @ weight
            return (weight @ weight).requires_grad


def _halved(value: Any) -> Any:
    return map_tensors(lambda x: x.half() if x.is_floating_point() else x, value)
