"""Emulate CUDA autocast's numerics on a CPU.

torch's CPU autocast stays in charge, with the rules that differ from CUDA's replaced. Below
autograd, half convolutions and matmuls run as on a tensor core: half operands, fp32
accumulation, a rounded result. So activations, saved tensors and gradients are truly half.

What CUDA does was read from its source and from torch's tables of op tests, and not run on a GPU.
These differences are known:

- An RNN keeps its state in fp32 between steps. Under bf16 it returns bf16, where cuDNN may use
  fp16. An FFT rounds only its result. A half `rrelu` raises.
- The gradients of `grid_sample` and of bilinear resizing are summed in fp32, where CUDA rounds each
  addition. So is a deterministic `scatter_add`, which CUDA rounds as it does `index_put`.
- A host scalar is rounded to half if it is added, or is a tensor on the left of `*` or `/`. CUDA
  keeps it in fp32. An `alpha` of `add` that half cannot hold raises. See also `device_scalars`.
- Without a GPU, torch disables a `torch.autocast("cuda")` that is built before the emulation
  begins. A decorator is put right from its source, but an object in a variable stays disabled.
- `einsum`, `mv` and RNN cells cast their weights at each call, without autocast's cache.
- Attention with dropout saves more bytes for backward.
- The CPU has half kernels that CUDA lacks, such as sparse products. Those run here.
"""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from amp_zoo.precision import torch_private
from amp_zoo.precision.cpu import device_scalars, indexed_sums
from amp_zoo.precision.cpu.cuda_rules import (
    CUDA_RULES,
    CUDNN_OPS,
    NAMED_TENSOR_RULES,
    RULED_OTHERWISE_ON_CPU,
    Rule,
)
from amp_zoo.precision.tensors import HALF_DTYPES, map_tensors

log = logging.getLogger(__name__)

_CASTABLE = (*HALF_DTYPES, torch.float32)  # like autocast, leave float64 and integers alone
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SLOW_OR_MISSING_IN_HALF = f"""
    convolution convolution_backward mm addmm bmm baddbmm addbmm mv addmv trace
    avg_pool3d avg_pool3d_backward grid_sampler_2d grid_sampler_2d_backward
    {_ATTENTION} {_ATTENTION}_backward
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
    multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward
"""
# CUDA keeps these ops' sums in fp32. The CPU's would stall or overflow, and raise a false alarm.
_SUMMED_IN_HALF_ON_CPU = """
    embedding_dense_backward _embedding_bag_dense_backward native_layer_norm_backward
    _log_softmax nll_loss_forward _adaptive_avg_pool3d
"""
_CLAMPS = [
    f"aten::{name}{form}"
    for name in ("clamp", "clamp_min", "clamp_max")
    for form in ("", "_", ".out")
]
_TORCHVISION_MISSING_IN_HALF = "nms roi_align _roi_align_backward"
_RNNS = [
    f"aten::{cell}.{form}"
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")  # padded and packed sequences
]
_FFTS = [
    f"aten::fft_{inverse}{kind}fft{dimensions}"
    for inverse in ("", "i")
    for kind in ("", "r", "h")
    for dimensions in ("", "2", "n")
]
_MISSING_IN_COMPLEX_HALF = (
    "angle div.Tensor sum.dim_IntList mean.dim exp log sqrt pow.Tensor_Scalar"
)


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
                result = op(*args, **kwargs)
                if device_scalars.note_reduction(result):
                    emulation.cover_device_scalars()
                return result
            dtype = torch.float32
            if rule is Rule.HALF or (
                rule is Rule.WIDEST and all(getattr(x, "dtype", None) != dtype for x in args)
            ):
                dtype = torch.get_autocast_dtype("cpu")
            result = op(*_cast(args, dtype), **kwargs)
            device_scalars.pass_on(args, result)
            if rule is Rule.FP32_AND_BACK:
                return map_tensors(lambda output: output.to(args[0].dtype), result)
            return result

    return kernel


def _widened_kernel(name: str) -> Callable[..., Any]:
    """Return a CPU kernel that computes half inputs in fp32 and rounds the result."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        # Attention's backward takes an fp32 log-sum-exp, after operands that must agree.
        operands = args[:3] if _ATTENTION in name else args
        if dtype not in HALF_DTYPES or _has_other_floats(operands, dtype):
            return stock.call_boxed(keyset, *args, **kwargs)  # mixed dtypes must still raise
        kwargs = {key: _cast(value, torch.float32) for key, value in kwargs.items()}
        result = stock.call_boxed(keyset, *_cast(args, torch.float32), **kwargs)
        if name.endswith(_ATTENTION):
            return result[0].to(dtype), result[1]  # the log-sum-exp is fp32 on every device
        return _cast(result, dtype)

    return kernel


def _has_other_floats(values: Iterable[Any], dtype: torch.dtype) -> bool:
    return any(isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point() for x in values)


def _clamp_kernel(name: str) -> Callable[..., Any]:
    """Return a CPU kernel that, like CUDA's, takes limits that are too large for half."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, x: Tensor, *limits: Any, **kwargs: Any) -> Tensor:
        if x.dtype in HALF_DTYPES:
            limits = tuple(_rounded_if_too_large(limit, x.dtype) for limit in limits)
        return stock.call_boxed(keyset, x, *limits, **kwargs)

    return kernel


def _rounded_if_too_large(limit: Any, dtype: torch.dtype) -> Any:
    """Round a limit that fp32 holds and `dtype` does not, which nearly always gives infinity."""
    if limit is None or not torch.finfo(dtype).max < abs(limit) <= torch.finfo(torch.float32).max:
        return limit
    return torch.tensor(limit, dtype=torch.float32, device="cpu").to(dtype).item()


def _dropout(x: Tensor, probability: float, train: bool) -> Tensor:
    """Apply dropout like CUDA: save a one-byte mask, and do not round 1 / (1 − p) to half."""
    return torch.native_dropout(x, probability, True)[0] if train and probability > 0 else x


def _rnn_kernel(name: str) -> Callable[..., Any]:
    """Return an RNN's autocast kernel. Like cuDNN, it takes and returns half, and sums in fp32."""
    op = torch_private.find_op(name)

    def kernel(*args: Any) -> Any:
        if args[0].dtype not in _CASTABLE:
            with torch_private.below_cpu_autocast():
                return op(*args)
        dtype = torch.get_autocast_dtype("cpu")
        with torch_private.below_cpu_autocast():
            return _cast(op(*_cast(_cast(args, dtype), torch.float32)), dtype)

    return kernel


def _fft_kernel(name: str, promotes_bf16: bool) -> Callable[..., Any]:
    """Return an FFT kernel that, like cuFFT, takes fp16 if each size is a power of two."""
    op = torch_private.find_op(name)
    kind = name.removeprefix("aten::fft_")
    is_inverse, makes_real = kind.startswith("i"), kind.startswith(("irfft", "hfft"))
    default_dim = {"t": -1, "2": (-2, -1), "n": None}[kind[-1]]

    def kernel(x: Tensor, size: Any = None, dim: Any = default_dim, norm: Any = None) -> Tensor:
        if x.dtype not in (torch.float16, torch.complex32):
            is_promoted = promotes_bf16 and x.dtype == torch.bfloat16
            return op.decompose(x.float() if is_promoted else x, size, dim, norm)
        emulation.cover_complex_half()
        wide = x.to(torch.complex64 if x.is_complex() else torch.float32)
        unscaled = op.decompose(wide, size, dim, "forward" if is_inverse else "backward")
        sizes = _signal_sizes(unscaled.shape if makes_real else x.shape, size, dim)
        if any(n & (n - 1) for n in sizes):
            raise RuntimeError(f"cuFFT computes in fp16 only at powers of two, not at {sizes}")
        # cuFFT rounds before torch normalises, so the sums can overflow whatever `norm` is.
        rounded = (unscaled if makes_real else torch.view_as_real(unscaled.resolve_conj())).half()
        if norm == "ortho":
            rounded = rounded / math.sqrt(math.prod(sizes))
        elif is_inverse != (norm == "forward"):
            rounded = rounded / math.prod(sizes)
        return rounded if makes_real else torch.view_as_complex(rounded)

    return kernel


def _signal_sizes(shape: torch.Size, size: Any, dim: Any) -> list[int]:
    """Return the lengths of an FFT's transformed dimensions, given its `n` or `s` and `dim`."""
    if isinstance(dim, int):
        return [size or shape[dim]]
    dims = dim or range(-len(size or shape), 0)
    return [shape[d] if n == -1 else n for d, n in zip(dims, size or [-1] * len(dims), strict=True)]


def _cuda_promotes_bf16_fft() -> bool:
    """Return whether this torch computes a bf16 FFT in fp32. Meta tensors follow CUDA here."""
    try:
        torch.fft.rfft(torch.empty(2, dtype=torch.bfloat16, device="meta"))
    except RuntimeError:
        return False
    return True


def _complex_half_kernel(name: str) -> Callable[..., Any]:
    """Return a CPU kernel that computes complex32 inputs in complex64 and rounds the result."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "aten::div.Tensor":  # a number arrives unwrapped, which `call_boxed` refuses
            dtype = torch.result_type(x, args[0])
            if dtype != torch.complex32:
                return torch.div(x, *args, rounding_mode=None)
            return (torch.as_tensor(x).to(torch.complex64) / args[0]).to(dtype)
        if x.dtype != torch.complex32:
            return stock.call_boxed(keyset, x, *args, **kwargs)
        result = stock.call_boxed(keyset, x.to(torch.complex64), *args, **kwargs)
        return result.to(torch.complex32 if result.is_complex() else torch.float16)

    return kernel


def _replacements() -> Iterator[contextlib.AbstractContextManager[None]]:
    """Yield a context manager for each kernel that the emulation replaces."""
    on_cpu = torch_private.ops_with_kernel("AutocastCPU")
    on_cuda = torch_private.ops_with_kernel("AutocastCUDA")
    for name in sorted(((on_cuda - on_cpu) | RULED_OTHERWISE_ON_CPU) - CUDNN_OPS):
        if rule := CUDA_RULES.get(name) or NAMED_TENSOR_RULES.get(name):
            kernel = _ruled_kernel(name, rule)
            yield torch_private.kernel_replaced(name, "AutocastCPU", kernel)
        else:
            log.warning("CUDA autocast has a rule for %s that is not emulated.", name)
    for name in sorted(on_cpu - on_cuda):
        yield torch_private.kernel_replaced(name, "AutocastCPU", torch.library.fallthrough_kernel)
    widened = [
        f"aten::{name}" for name in (_SLOW_OR_MISSING_IN_HALF + _SUMMED_IN_HALF_ON_CPU).split()
    ]
    if "torchvision::nms" in on_cpu:
        widened += [f"torchvision::{name}" for name in _TORCHVISION_MISSING_IN_HALF.split()]
    for name in widened:
        yield torch_private.kernel_replaced(name, "CPU", _widened_kernel(name), with_keyset=True)
    for name in _CLAMPS:
        yield torch_private.kernel_replaced(name, "CPU", _clamp_kernel(name), with_keyset=True)
    for name, kernel in indexed_sums.cpu_kernels():
        yield torch_private.kernel_replaced(name, "CPU", kernel, with_keyset=True)
    for name in _RNNS:
        yield torch_private.kernel_replaced(name, "AutocastCPU", _rnn_kernel(name))
    promotes_bf16 = _cuda_promotes_bf16_fft()
    for name in _FFTS:
        for key in ("AutogradCPU", "CPU"):  # inference mode skips the first
            yield torch_private.kernel_replaced(name, key, _fft_kernel(name, promotes_bf16))
    yield torch_private.kernel_replaced("aten::dropout", "AutogradCPU", _dropout)
    if not torch.cuda.is_available():
        yield torch_private.cuda_autocast_means_cpu()


class _Emulation:
    """Turns the emulation on and off for the whole process, as it must cover `backward()` too."""

    def __init__(self) -> None:
        self.is_on = False
        self._undo = contextlib.ExitStack()
        self._covers_torchvision = self._covers_complex_half = self._covers_device_scalars = False

    def switch(self, on: bool) -> None:
        """Install or remove the kernels. That takes some 50 ms, unless nothing changes."""
        has_torchvision = "torchvision" in sys.modules  # importing it adds ruled ops
        if on == self.is_on and has_torchvision == self._covers_torchvision:
            return
        self._undo.close()
        self._covers_complex_half = self._covers_device_scalars = False
        self.is_on, self._covers_torchvision = on, has_torchvision
        if on:
            for replacement in _replacements():
                self._undo.enter_context(replacement)

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        """Switch it on or off until the block ends."""
        was_on = self.is_on
        self.switch(on)
        try:
            with self.covering_cuda_blocks():
                yield
        finally:
            self.switch(was_on)

    def cover_complex_half(self) -> None:
        """Add the complex32 kernels that CUDA has, once an FFT makes such a tensor.

        They are not added from the start, as every division and sum would then pay for a detour.
        """
        if self._covers_complex_half:
            return
        self._covers_complex_half = True
        for name in (f"aten::{x}" for x in _MISSING_IN_COMPLEX_HALF.split()):
            kernel = _complex_half_kernel(name)
            replacement = torch_private.kernel_replaced(name, "CPU", kernel, with_keyset=True)
            self._undo.enter_context(replacement)

    def cover_device_scalars(self) -> None:
        """Add the kernels that round a 0-dim operand, once there is one that needs them."""
        if self._covers_device_scalars:
            return
        self._covers_device_scalars = True
        for name, kernel in device_scalars.autocast_kernels():
            self._undo.enter_context(torch_private.kernel_replaced(name, "AutocastCPU", kernel))

    def covering_cuda_blocks(self) -> contextlib.AbstractContextManager[None]:
        """Let `autocast("cuda")` act on the CPU until the block ends, if there is a real GPU.

        Without a GPU, `switch` does that for the whole process.
        """
        if self.is_on and torch.cuda.is_available():
            return torch_private.cuda_autocast_means_cpu()
        return contextlib.nullcontext()


emulation = _Emulation()
