"""Look up ops, replace their kernels, and intercept them below autograd."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry

from amp_zoo.precision.torch_private.compiler import uncompiled

_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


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


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


@contextlib.contextmanager
def intercepted(handler: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Let `handler(op, args, kwargs)` run each op, below autocast and autograd. It is slow."""
    with uncompiled(), _Interceptor(handler):
        yield


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Inside `intercepted`, run ops of our own without the handler."""
    return _disable_current_modes()


def count_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Return the FLOPs of a convolution, matmul or attention. Other ops count as 0."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name.replace("_for_cpu", "")) if "_for_cpu" in name else None
    formula = flop_registry.get(packet or op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def get_fp32_precision(backend: str, op: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, op)


def set_fp32_precision(backend: str, op: str, precision: str) -> None:
    """Set one `fp32_precision` flag. The public attributes do not reach each one on its own."""
    torch._C._set_fp32_precision_setter(backend, op, precision)
