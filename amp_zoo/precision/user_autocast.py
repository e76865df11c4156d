"""`amp_zoo.autocast` and `amp_zoo.keep_fp32`, for a training loop that the user writes."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn

from amp_zoo.errors import UserError
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.fp32_set import Fp32Set, idle_warning
from amp_zoo.precision.policy import require_dtype
from amp_zoo.precision.tensors import model_device
from amp_zoo.precision.torch_private import (
    as_one_module,
    compile_backward_without_autocast_from_now_on,
    compiler_set_for_fp32_sets,
)

Modules = nn.Module | Mapping[str, nn.Module] | Sequence[nn.Module]

# Activation checkpointing runs modules again during backward(), after the block has ended.
_kept_for_backward: weakref.WeakKeyDictionary[nn.Module, Fp32Set] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def autocast(
    model: Modules, dtype: torch.dtype = torch.float16, keep_fp32: Iterable[str] = ()
) -> Iterator[None]:
    """Run a forward pass under `torch.autocast`, but keep some modules in fp32.

    It follows CUDA's autocast rules on whatever device `model` is. Call `backward()` after the
    block, as with `torch.autocast`.

    Args:
        model: The network, whose weights stay fp32. Or a dict or list of modules, whose names then
            start with their key or position.
        dtype: `torch.float16`, which needs a `GradScaler`, or `torch.bfloat16`.
        keep_fp32: Names as in `model.named_modules()`, or globs. These modules run with autocast
            off and their half inputs upcast.

    Example:
        with amp_zoo.autocast(model, keep_fp32=["head", "*.norm"]):
            loss = criterion(model(images), labels)
        scaler.scale(loss).backward()

    On a CPU the rules are emulated. As the emulation must also cover `backward()`, the first call
    installs it for the whole process: from then on `torch.autocast("cpu")` follows CUDA's rules.
    """
    root = root_module(model)
    device = model_device(root)
    require_dtype(device, dtype)
    if device.type == "cpu":
        emulation.switch(True)
    release_fp32_set(model)

    patterns = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
    fp32_set = Fp32Set(root, patterns, device.type, watch_checkpointing=True)
    cuda_blocks = (
        emulation.covering_cuda_blocks() if device.type == "cpu" else contextlib.nullcontext()
    )
    try:
        with cuda_blocks, compiler_set_for_fp32_sets(), torch.autocast(device.type, dtype):
            yield
    finally:
        if fp32_set.end_forward():
            fp32_set.on_removal(compile_backward_without_autocast_from_now_on())
            _kept_for_backward[_owner(model)] = fp32_set
        else:
            fp32_set.remove()
    for pattern in fp32_set.never_ran():
        warnings.warn(idle_warning(pattern), stacklevel=3)


def keep_fp32(model: Modules, patterns: str | Iterable[str]) -> Fp32Set:
    """Keep some modules in fp32 from now on, inside any autocast block.

    Use it where the block is not yours to change, as under Lightning or the Hugging Face Trainer.
    It renames no parameter, and a saved or scripted model is the same as without it. Meanwhile
    `torch.compile` assumes that `backward()` is called outside autocast.

    It installs no emulation. A deep copy of the model is in the set too, and so is a trace or an
    export that runs under autocast.

    Args:
        model: The network, or a dict or list of modules, as for `amp_zoo.autocast`.
        patterns: Names as in `model.named_modules()`, or globs. "" is the whole model.

    Returns:
        An object whose `remove()` undoes it.

    Example:
        amp_zoo.keep_fp32(model, ["*.wo"])
        trainer.train()
    """
    root = root_module(model)
    names = [patterns] if isinstance(patterns, str) else patterns
    fp32_set = Fp32Set(root, names, device_type=None)
    fp32_set.on_removal(compile_backward_without_autocast_from_now_on())
    return fp32_set


def root_module(model: Modules) -> nn.Module:
    """Return `model`, or a module whose children are those of a dict or list."""
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping | list | tuple) or not model:
        raise UserError(
            f"model must be an nn.Module, or a dict or list of them, not {type(model).__name__}. "
            'For a plain class, hand over its modules: {"net": trainer.net, ...}.'
        )
    items = model.items() if isinstance(model, Mapping) else enumerate(model)
    children = {str(name): module for name, module in items}
    for name, module in children.items():
        if not isinstance(module, nn.Module):
            raise UserError(f"model[{name}] must be an nn.Module, not {type(module).__name__}.")
        if not name or "." in name:
            raise UserError(f"The module name '{name}' must not be empty or contain a dot.")
    return as_one_module(children)


def release_fp32_set(model: Modules) -> None:
    """Remove the set that the last block on `model` has left in place for `backward()`."""
    if fp32_set := _kept_for_backward.pop(_owner(model), None):
        fp32_set.remove()


def _owner(model: Modules) -> nn.Module:
    """Return the module that stands for `model`, as a dict or list cannot be a weak key."""
    return model if isinstance(model, nn.Module) else next(root_module(model).children())
