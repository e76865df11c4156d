"""`amp_zoo.autocast`, for a training loop that the user writes."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from amp_zoo.precision.emulation import emulation
from amp_zoo.precision.fp32_set import Fp32Set, idle_warning
from amp_zoo.precision.policy import require_dtype
from amp_zoo.precision.tensors import model_device
from amp_zoo.precision.torch_private import backward_compiled_without_autocast

# Activation checkpointing runs modules again during backward(), after the block has ended.
_kept_for_backward: weakref.WeakKeyDictionary[nn.Module, Fp32Set] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def autocast(
    model: nn.Module, dtype: torch.dtype = torch.float16, keep_fp32: Iterable[str] = ()
) -> Iterator[None]:
    """Run a forward pass under CUDA's autocast rules, on whatever device `model` is.

    The modules named in `keep_fp32` (names as in `model.named_modules()`, or globs) run with
    autocast off and their half inputs upcast. Call `backward()` after the block.

    On a CPU the rules are emulated. As the emulation must also cover `backward()`, the first call
    installs it for the whole process: from then on `torch.autocast("cpu")` follows CUDA's rules.
    """
    device = model_device(model)
    require_dtype(device, dtype)
    if device.type == "cpu":
        emulation.switch(True)
    if model in _kept_for_backward:
        _kept_for_backward.pop(model).remove()

    patterns = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    fp32_set = Fp32Set(model, patterns, device.type, watch_checkpointing=True)
    cuda_blocks = (
        emulation.covering_cuda_blocks() if device.type == "cpu" else contextlib.nullcontext()
    )
    try:
        with cuda_blocks, backward_compiled_without_autocast(), torch.autocast(device.type, dtype):
            yield
    finally:
        if fp32_set.end_forward():
            _kept_for_backward[model] = fp32_set
        else:
            fp32_set.remove()
    for pattern in fp32_set.never_ran():
        warnings.warn(idle_warning(pattern), stacklevel=3)
