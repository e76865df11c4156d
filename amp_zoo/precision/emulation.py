"""CUDA autocast's numerics on a CPU.

torch's CPU autocast stays in charge, with the rules that differ from CUDA's replaced. Below
autograd, half convolutions and products run as on a tensor core: half operands, fp32
accumulation, a rounded result. So activations, saved tensors and gradients are truly half.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision import torch_private
from amp_zoo.precision.cuda_rules import CUDA_RULES, CUDNN_OPS, RULED_OTHERWISE_ON_CPU, Rule
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors

log = logging.getLogger(__name__)

_CASTABLE = (*HALF_DTYPES, torch.float32)  # like autocast, leave float64 and integers alone
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SLOW_OR_MISSING_IN_HALF = f"""
    convolution convolution_backward mm addmm bmm baddbmm addbmm mv addmv trace
    avg_pool3d avg_pool3d_backward grid_sampler_2d grid_sampler_2d_backward
    {_ATTENTION} {_ATTENTION}_backward
"""
_TORCHVISION_MISSING_IN_HALF = "nms roi_align _roi_align_backward"


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype != dtype and value.dtype in _CASTABLE else value
    if isinstance(value, list | tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value


def _ruled_kernel(name: str, rule: Rule) -> Callable[..., Any]:
    """Return the autocast kernel that applies one of CUDA's rules to an op."""
    op = torch_private.find_op(name)
    parameters = [argument.name for argument in torch_private.op_schema(op).arguments]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if rule is Rule.BANNED:
            raise RuntimeError(f"{name} is unsafe to autocast: use its _with_logits form")
        with torch_private.below_cpu_autocast():
            if rule is Rule.FP32_RESULT:
                if args[0].dtype in HALF_DTYPES and len(args) <= parameters.index("dtype"):
                    kwargs.setdefault("dtype", torch.float32)
                return op(*args, **kwargs)
            dtype = torch.float32
            if rule is Rule.HALF or (
                rule is Rule.WIDEST and all(getattr(x, "dtype", None) != dtype for x in args)
            ):
                dtype = torch.get_autocast_dtype("cpu")
            result = op(*_cast(args, dtype), **kwargs)
            if rule is Rule.FP32_AND_BACK:
                return map_tensors(lambda output: output.to(args[0].dtype), result)
            return result

    return kernel


def _widened_kernel(name: str) -> Callable[..., Any]:
    """Return a CPU kernel that computes half inputs in fp32 and rounds the result."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in HALF_DTYPES or any(getattr(x, "dtype", dtype) != dtype for x in args[1:3]):
            return stock.call_boxed(keyset, *args, **kwargs)  # mixed dtypes must still raise
        kwargs = {key: _cast(value, torch.float32) for key, value in kwargs.items()}
        result = stock.call_boxed(keyset, *_cast(args, torch.float32), **kwargs)
        if name.endswith(_ATTENTION):
            return result[0].to(dtype), result[1]  # the log-sum-exp is fp32 on every device
        return _cast(result, dtype)

    return kernel


def _dropout(x: Tensor, probability: float, train: bool) -> Tensor:
    """Dropout as on CUDA, which saves a one-byte mask and does not round 1 / (1 − p) to half."""
    return torch.native_dropout(x, probability, True)[0] if train and probability > 0 else x


def _replacements() -> Iterator[contextlib.AbstractContextManager[None]]:
    on_cpu = torch_private.ops_with_kernel("AutocastCPU")
    on_cuda = torch_private.ops_with_kernel("AutocastCUDA")
    for name in sorted(((on_cuda - on_cpu) | RULED_OTHERWISE_ON_CPU) - CUDNN_OPS):
        if name in CUDA_RULES:
            kernel = _ruled_kernel(name, CUDA_RULES[name])
            yield torch_private.kernel_replaced(name, "AutocastCPU", kernel)
        else:
            log.warning("CUDA autocast has a rule for %s that is not emulated.", name)
    for name in sorted(on_cpu - on_cuda):
        yield torch_private.kernel_replaced(name, "AutocastCPU", torch.library.fallthrough_kernel)
    widened = [f"aten::{name}" for name in _SLOW_OR_MISSING_IN_HALF.split()]
    if "torchvision::nms" in on_cpu:
        widened += [f"torchvision::{name}" for name in _TORCHVISION_MISSING_IN_HALF.split()]
    for name in widened:
        yield torch_private.kernel_replaced(name, "CPU", _widened_kernel(name), with_keyset=True)
    yield torch_private.kernel_replaced("aten::dropout", "AutogradCPU", _dropout)
    if not torch.cuda.is_available():
        yield torch_private.cuda_autocast_means_cpu()


class _Emulation:
    """The process-wide switch. Turning it on takes some 50 ms, and it must cover `backward()`."""

    def __init__(self) -> None:
        self.is_on = False
        self._undo = contextlib.ExitStack()
        self._covers_torchvision = False

    def switch(self, on: bool) -> None:
        has_torchvision = "torchvision" in sys.modules  # importing it adds ruled ops
        if on == self.is_on and has_torchvision == self._covers_torchvision:
            return
        self._undo.close()
        self.is_on, self._covers_torchvision = on, has_torchvision
        if on:
            for replacement in _replacements():
                self._undo.enter_context(replacement)

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        was_on = self.is_on
        self.switch(on)
        try:
            with self.covering_cuda_blocks():
                yield
        finally:
            self.switch(was_on)

    def covering_cuda_blocks(self) -> contextlib.AbstractContextManager[None]:
        """Beside a real GPU, `autocast("cuda")` is borrowed for a block, never for the process."""
        if self.is_on and torch.cuda.is_available():
            return torch_private.cuda_autocast_means_cpu()
        return contextlib.nullcontext()


emulation = _Emulation()
