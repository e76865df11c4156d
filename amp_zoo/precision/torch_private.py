"""Every use of a private torch API, and the only patch of torch. Check here on each upgrade."""

import ast
import contextlib
import functools
import inspect
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from amp_zoo.precision.tensors import tensors_in

_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_AUTOCAST_STATE_FUNCTIONS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def find_op(name: str) -> Any:
    """Return the overload called, for example, "aten::sum.dim_IntList"."""
    namespace, packet, overload, *_ = re.split(r"::|\.", f"{name}.default")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def op_schema(op: Any) -> Any:
    return op._schema


def ops_with_kernel(dispatch_key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key))


def below_cpu_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)


@contextlib.contextmanager
def kernel_replaced(name: str, dispatch_key: str, kernel: Any, **options: bool) -> Iterator[None]:
    with torch.library._scoped_library(name.split("::")[0], "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, kernel, dispatch_key, allow_override=True, **options)
        yield


@contextlib.contextmanager
def cuda_autocast_means_cpu() -> Iterator[None]:
    """Make `autocast("cuda", ...)` and `custom_fwd(device_type="cuda")` act on CPU autocast."""
    module = torch.amp.autocast_mode
    stock_init, stock_cast = module.autocast.__init__, module._cast
    stock_enter = module.autocast.__enter__

    def alias(device_type: str) -> str:
        return "cpu" if device_type == "cuda" else device_type

    @torch.compiler.disable  # after a graph break, it would be compiled on its own, and fail
    @functools.wraps(stock_init)  # torch.compile reads its signature
    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and dtype is None and not _is_inside_autocast_block():
            dtype = torch.float16  # CUDA's default; the CPU's is bf16
        stock_init(self, alias(device_type), dtype, *args, **kwargs)

    @functools.wraps(stock_enter)
    def enter(self: Any) -> Any:
        stock_enter(self)
        if may_be_disabled_by_torch(self) and _is_enabled_decorator(self):
            torch.set_autocast_enabled("cpu", True)  # __exit__ undoes it
        return self

    def cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return stock_cast(value, alias(device_type), dtype)

    def aliased(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(device_type: Any = "cuda", *args: Any, **kwargs: Any) -> Any:
            if isinstance(device_type, bool):  # the old form, set_autocast_enabled(False)
                return function("cpu", device_type)
            return function(alias(device_type), *args, **kwargs)

        return call

    patches: list[tuple[Any, str, Any]] = [
        (module.autocast, "__init__", init),
        (module.autocast, "__enter__", enter),
        (module, "_cast", cast),
        *((torch, name, aliased(getattr(torch, name))) for name in _AUTOCAST_STATE_FUNCTIONS),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run all compiled code eagerly until the block ends.

    With deterministic algorithms on a GPU, torchvision swaps its RoIAlign kernel for Python code
    that only fits in memory once it is compiled. Here the kernel runs instead.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        if module := sys.modules.get("torchvision.ops.roi_align"):
            undo.callback(setattr, module, "_roi_align", module._roi_align)
            vars(module)["_roi_align"] = torch.ops.torchvision.roi_align
        yield


@contextlib.contextmanager
def compiler_set_for_fp32_sets() -> Iterator[None]:
    """Change two settings of `torch.compile` that the fp32 set depends on, for a block."""
    functorch: Any = torch._functorch.config
    dynamo: Any = torch._dynamo.config
    with (
        # By default, backward is traced under the autocast that was on when forward began. That
        # would run the set's backward matmuls in half. We call backward() outside autocast.
        functorch.patch(backward_pass_autocast="off"),
        # A kept module notes that it ran. Inside activation checkpointing that breaks the graph.
        dynamo.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
    ):
        yield


def compile_backward_without_autocast_from_now_on() -> None:
    """Make the first of those settings last, for graphs that are compiled during `backward()`."""
    config: Any = torch._functorch.config
    config.backward_pass_autocast = "off"
    # The default too: a value that is set holds in one thread, and CUDA's backward has its own.
    config._config["backward_pass_autocast"].default = "off"


def mark_dynamic(tensor: Tensor, *dimensions: int) -> Tensor:
    """Tell `torch.compile` that these sizes of a tensor vary, and return the tensor."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def keeping_image_size_dynamic() -> contextlib.AbstractContextManager[Any]:
    """Tell Inductor that all convolutions are channels-last. Their inputs must be so already.

    Else torch 2.14 reads the layout from a gradient's strides, and so fixes its height and width.
    """
    from torch._inductor import config

    return config.patch(force_layout_optimization=True)


def remove_ddp_hooks(ddp: Any) -> None:
    """Remove the autograd hooks that a DistributedDataParallel has put on its parameters."""
    ddp._remove_autograd_hooks()


def skipped_cuda_graph_count() -> int:
    """Return for how many graphs Inductor has declined to use CUDA graphs in this process."""
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def compilation_count() -> int:
    """Return how often `torch.compile` has tried to compile a function in this process."""
    return torch._dynamo.utils.counters["frames"]["total"]


def eager_where_compiling_fails() -> contextlib.AbstractContextManager[Any]:
    """Make `torch.compile` log a warning and run a function eagerly, where it would raise."""
    config: Any = torch._dynamo.config
    return config.patch(suppress_errors=True)


def get_fp32_precision(backend: str, op: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, op)


def set_fp32_precision(backend: str, op: str, precision: str) -> None:
    """Set one `fp32_precision` flag. The public attributes do not reach each one on its own."""
    torch._C._set_fp32_precision_setter(backend, op, precision)


@contextlib.contextmanager
def intercepted(handler: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Let `handler(op, args, kwargs)` run each op, below autocast and autograd. It is slow."""
    with uncompiled(), _Interceptor(handler):
        yield


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Inside `intercepted`, run ops of our own without the handler."""
    return _disable_current_modes()


def only_views(op: Any) -> bool:
    """Return whether an op changes no value, but at most how values are viewed."""
    return op.is_view or torch.Tag.inplace_view in op.tags


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    written = (x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write)
    return tensors_in([given.get(name) for name in written])


def count_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Return the FLOPs of a convolution, matmul or attention. Other ops count as 0."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name.replace("_for_cpu", "")) if "_for_cpu" in name else None
    formula = flop_registry.get(packet or op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def running_node() -> int | None:
    """Return the sequence number of the autograd node that backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def newest_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def __getattr__(name: str) -> bool:
    """Answer `IN_BACKWARD` and `MAY_BE_RECOMPUTED` (inside activation checkpointing) afresh.

    They are attributes because `torch.compile` checks those before each call of a graph, whereas
    a function would break the graph.
    """
    if name == "IN_BACKWARD":
        return torch._C._current_graph_task_id() != -1
    if name == "MAY_BE_RECOMPUTED":
        # The non-reentrant kind sets saved-tensor hooks. The reentrant one is a Function.
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        in_function = not torch._C._is_fwd_grad_enabled()
        return (has_hooks or in_function) and not torch.is_inference_mode_enabled()
    raise AttributeError(name)


def buffer_table(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers. Unlike `named_buffers`, it has those set to None."""
    return module._buffers


def saved_for_backward(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that one node of autograd's graph holds.

    Those that hooks have packed away, as activation checkpointing does, are left out.
    """
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            raw = getattr(node, name)
            entries = raw if isinstance(raw, tuple) else [raw]
            if all(entry is None or entry.unpack_hook is None for entry in entries):
                public = "saved_tensors" if name == "_raw_saved_tensors" else name[len("_raw") :]
                yield from tensors_in(getattr(node, public))


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in few kernel launches. torch fuses only lists of one dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.layout == torch.strided:
            same_targets, same_sources = by_dtype.setdefault(target.dtype, ([], []))
            same_targets.append(target)
            same_sources.append(source)
        else:
            target.copy_(source)
    for same_targets, same_sources in by_dtype.values():
        torch._foreach_copy_(same_targets, same_sources)


def lerp_all(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(list(targets), list(ends), weight)


def uncompile(module: torch.nn.Module) -> None:
    """Undo `module.compile()`."""
    module._compiled_call_impl = None


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a tensor lives inside `vmap`, `jacrev` or the like, and must stay there."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _is_inside_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def may_be_disabled_by_torch(block: Any) -> bool:
    """Return whether an `autocast("cuda")` is off, perhaps only because there is no GPU.

    torch disables such a block when it is built, and does not keep what was asked for. This
    concerns the blocks that were built before the emulation began, such as decorators.
    """
    return block.device == "cuda" and not block._enabled and not torch.cuda.is_available()


def decorated_function(block: Any) -> Callable[..., Any] | None:
    """Return the function that `block` decorates, if the block is being entered for it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "decorate_autocast":
            names = frame.f_locals
            return names["func"] if names.get("autocast_instance") is block else None
        frame = frame.f_back
    return None


def _is_enabled_decorator(block: Any) -> bool:
    """Return whether `block` is a decorator whose source code asks for autocast to be on."""
    if (decorated := decorated_function(block)) is None:
        return False
    function = inspect.unwrap(decorated)
    code = getattr(function, "__code__", None)
    enabled = _enabled_argument(code) if code else None
    if isinstance(enabled, ast.Name):  # as in @autocast("cuda", enabled=USE_AMP)
        return function.__globals__.get(enabled.id) is True
    return isinstance(enabled, ast.Constant) and bool(enabled.value)


@functools.cache
def _enabled_argument(code: Any) -> ast.expr | None:
    """Return the `enabled` argument of a function's autocast decorator, or None without one."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    for call in getattr(definition, "decorator_list", ()):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("autocast"):
            given = [x.value for x in call.keywords if x.arg == "enabled"] + call.args[2:3]
            # torch.cuda.amp.autocast takes `enabled` first, where torch.autocast takes the device.
            given += [x for x in call.args[:1] if isinstance(getattr(x, "value", None), bool)]
            return given[0] if given else ast.Constant(True)
    return None


@contextlib.contextmanager
def autocast_blocks_watched(
    after_enter: Callable[[Any], None], after_exit: Callable[[Any], None]
) -> Iterator[None]:
    """Call the two functions with each autocast block, including those built earlier."""
    blocks: Any = torch.autocast
    stock_enter, stock_exit = blocks.__enter__, blocks.__exit__

    @functools.wraps(stock_enter)
    def enter(self: Any) -> Any:
        stock_enter(self)
        after_enter(self)
        return self

    @functools.wraps(stock_exit)
    def leave(self: Any, *exception: Any) -> Any:
        stock_exit(self, *exception)
        after_exit(self)
        return False

    blocks.__enter__, blocks.__exit__ = enter, leave
    try:
        yield
    finally:
        blocks.__enter__, blocks.__exit__ = stock_enter, stock_exit


def is_in_custom_forward() -> bool:
    """Return whether the `forward` of a custom `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_custom_function() -> Any:
    """Return the custom `autograd.Function` class whose `backward` is running, or None."""
    return getattr(torch._C._current_autograd_node(), "_forward_cls", None)


def as_one_module(modules: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """Return a parent of `modules`. Unlike `ModuleDict`, it allows names like "train" or "eval"."""
    parent = torch.nn.Module()
    parent._modules.update(modules)
    return parent
