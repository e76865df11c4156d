"""What the probe needs to follow a training loop, and to stand in for CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.output_code import CompiledFxGraph
from torch.amp.grad_scaler import OptState
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils import _device
from torch.utils.data import dataloader

from amp_zoo.precision.tensors import is_dense

# Each is an (owner, attribute) pair, which all calls of that kind go through.
AUTOGRAD_ENGINE = (torch.autograd, "_engine_run_backward")  # for backward() and autograd.grad()
MODULE_CONVERSION = (nn.Module, "_apply")  # for half(), to() and the like
NEXT_BATCH = (dataloader._BaseDataLoaderIter, "__next__")
TRACE_CHECK = (torch.jit._trace, "_check_trace")  # it views numbers, which a mode gets unwrapped
INDUCTOR_GRAPH = (CompiledFxGraph, "__call__")  # its fused kernels are no ops
MATH_ATTENTION_SWITCH = (torch._C, "_set_sdp_use_math")
SYNC_BATCH_NORM_SETUP = (nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle")
DEFAULT_DEVICE = (_device.DeviceContext, "__init__")  # for `with torch.device(...)`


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


def has_checked_gradients(scaler: torch.amp.GradScaler, optimizer: Optimizer | None) -> bool:
    """Return whether, since `update()`, the scaler has met gradients of this optimiser, or any."""
    states = scaler._per_optimizer_states
    chosen = [x for key, x in states.items() if optimizer is None or key == id(optimizer)]
    return any(x["found_inf_per_device"] for x in chosen)


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    return scaler._scale is not None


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


def local_values(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def are_the_only_users(views: list[Tensor]) -> bool:
    """Return whether nothing but these views, of one storage, keeps it alive."""
    storage = views[0].untyped_storage()  # whose Python object is one user
    own = sum(1 + (x._base is not None) for x in views)
    return torch._C._storage_Use_Count(storage._cdata) <= own + 1


def is_running_leaf_node() -> bool:
    """Return whether backward is writing a `.grad`, or is running the hooks that follow that."""
    node = torch._C._current_autograd_node()
    if node is None:
        return torch._C._current_graph_task_id() != -1
    return type(node) is torch._C._functions.AccumulateGrad


def constant_factors(node: Any) -> list[float]:
    """Return the single numbers by which a node of autograd's graph multiplies."""
    saved = [getattr(node, f"_saved_{name}", None) for name in ("self", "other")]
    tensors = [x for x in saved if isinstance(x, Tensor) and x.numel() == 1 and not x.requires_grad]
    return [float(x) for x in (*tensors, *(x for x in saved if isinstance(x, int | float)))]


def is_plain(value: Any) -> bool:
    """Return whether this is a dense tensor with memory of its own, unlike a DTensor or vmap's."""
    if not isinstance(value, Tensor) or is_lazy(value) or not is_dense(value) or value.is_meta:
        return False
    is_wrapper = torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)
    return not (is_wrapper or torch._C._functorch.is_functorch_wrapped_tensor(value))
