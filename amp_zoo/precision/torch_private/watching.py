"""What `amp_zoo.check` needs to follow a training loop, and to stand in for CUDA."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils import _device
from torch.utils.data import dataloader

# Each is an (owner, attribute) pair, which all calls of that kind go through.
AUTOGRAD_ENGINE = (torch.autograd, "_engine_run_backward")  # for backward() and autograd.grad()
MODULE_CONVERSION = (nn.Module, "_apply")  # for half(), to() and the like
NEXT_BATCH = (dataloader._BaseDataLoaderIter, "__next__")
MATH_ATTENTION_SWITCH = (torch._C, "_set_sdp_use_math")
SYNC_BATCH_NORM_SETUP = (nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle")
DEFAULT_DEVICE = (_device.DeviceContext, "__init__")  # for `with torch.device(...)`


def function_mode_count() -> int:
    """Return how many TorchFunctionModes are in force in this thread."""
    return torch._C._len_torch_function_stack()


def push_function_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop_function_mode(mode: Any) -> bool:
    """Leave a TorchFunctionMode if it is the innermost one, and return whether it was."""
    count = function_mode_count()
    if count and torch._C._get_function_stack_at(count - 1) is mode:
        torch._C._pop_torch_function_stack()
        return True
    return False


def remove_function_mode(mode: Any) -> None:
    """Leave a TorchFunctionMode, also if others were entered after it."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(function_mode_count())]
    for other in reversed(stack):
        if other is not mode:
            push_function_mode(other)


def never_compile_on_its_own(function: Callable[..., Any]) -> None:
    """Let `torch.compile` trace through a function, but never start a graph with it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def script_as(function: Any, stock: Any) -> None:
    """Let TorchScript take `function` for the built-in op that `stock` is, if it is one."""
    if op := torch.jit._builtins._find_builtin(stock):
        torch.jit._builtins._register_builtin(function, op)
        _kept_for_torchscript.append(function)  # the table knows it by its id


_kept_for_torchscript: list[Any] = []


@functools.cache
def ops_that_take_a_device() -> set[str]:
    """Return the names of the aten ops that have a `device` argument."""
    return {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and any(x.name == "device" for x in schema.arguments)
    }


def requested_autocast(block: Any) -> torch.dtype | None:
    """Return the dtype of an autocast block, or None if it is disabled."""
    return block.fast_dtype if block._enabled else None


def found_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Return whether the scaler has met an inf or a NaN in this optimiser's gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return any(x.item() for x in state.get("found_inf_per_device", {}).values())


def scaler_stage(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> str:
    """Return "ready", "unscaled" or "stepped": how far an optimiser is since `update()`."""
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return state.get("stage", OptState.READY).name.lower()


def loss_scale_of(scaler: torch.amp.GradScaler) -> float:
    """Return what `get_scale()` does, without calling it."""
    return scaler._init_scale if scaler._scale is None else scaler._scale.item()


def restart_loss_scale(scaler: torch.amp.GradScaler, scale: float) -> None:
    if scaler._scale is not None:
        scaler._scale.fill_(scale)


def node_number(tensor: Tensor) -> int:
    """Return the sequence number of the autograd node that made a tensor."""
    return tensor.grad_fn._sequence_nr()  # type: ignore[union-attr]


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside DataParallel, DistributedDataParallel or `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    return next((x for name, x in module.named_children() if name == "_orig_mod"), None)


@contextlib.contextmanager
def parameters_replaced(root: nn.Module, others: dict[int, nn.Parameter]) -> Iterator[None]:
    """Put `others[id(parameter)]` in the place of each parameter, until the block ends."""
    with contextlib.ExitStack() as undo:
        for module in root.modules():
            for name, parameter in module._parameters.items():
                if id(parameter) in others:
                    undo.callback(module._parameters.__setitem__, name, parameter)
                    module._parameters[name] = others[id(parameter)]
            if isinstance(module, nn.RNNBase):  # it holds them in a list too
                undo.callback(vars(module).update, _rnn_lists(module))
                module._flat_weights = [others.get(id(x), x) for x in module._flat_weights]
                module._flat_weight_refs = [None] * len(module._flat_weights)
        yield


def _rnn_lists(module: nn.RNNBase) -> dict[str, Any]:
    return {name: vars(module)[name] for name in ("_flat_weights", "_flat_weight_refs")}


def optimizer_twin(optimizer: Optimizer, groups: Any, state: Any) -> Optimizer | None:
    """Return an optimiser of the same class on other parameters, without the first one's hooks.

    It is None if the optimiser holds more than plain settings, which a step might change.
    """
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name in ("param_groups", "state", "step", "grad_scale", "found_inf"):
            continue
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            value = type(value)()
        elif name != "defaults" and not isinstance(value, str | int | float | torch.dtype | None):
            return None
        vars(twin)[name] = value
    twin.param_groups, twin.state = groups, state
    return twin
