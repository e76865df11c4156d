"""Put the tensors, modules and generators that are meant for CUDA on the CPU."""

import contextlib
import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.check.callers import calling_file, is_users
from amp_zoo.check.fake_cuda.driver import current_device
from amp_zoo.check.patching import replaced, wrapped
from amp_zoo.precision.torch_private import watching

_CPU = torch.device("cpu")
_FACTORIES_WITHOUT_AN_OP = {
    *("tensor", "as_tensor", "asarray", "new", "new_tensor", "sparse_coo_tensor"),
    *("fftfreq", "rfftfreq"),
}
_TENSOR_TYPES = "Float Half BFloat16 Double Byte Char Short Int Long Bool"
# No tensor is ever on this device, so its autocast does nothing.
_IDLE_DEVICE = "ipu"

Patch = contextlib.AbstractContextManager[Any]


class Placement:
    """Maps each request for a CUDA device to the CPU.

    Once something has been put "on CUDA", the user's own code is also told that its tensors are
    there, so that it takes the branches that it would on a GPU. Libraries are told the truth, as
    they would otherwise reach for kernels that are not there.
    """

    def __init__(self) -> None:
        self._has_used_cuda = False

    def patches(self) -> Iterator[Patch]:
        for owner, name in _factories():
            yield wrapped(owner, name, self._make)
        for owner in (Tensor, nn.Module):
            yield wrapped(owner, "to", self._move)
        yield wrapped(Tensor, "type", self._move)
        yield wrapped(Tensor, "cuda", self._stay)
        for owner in (torch.UntypedStorage, torch.TypedStorage):
            yield wrapped(owner, "cuda", self._stay)
        yield wrapped(Tensor, "pin_memory", lambda stock, tensor, *_, **__: tensor)
        yield wrapped(Tensor, "record_stream", lambda *_: None)
        yield replaced(Tensor, "device", self._as_on_cuda(Tensor.device, _cuda_device))
        yield replaced(Tensor, "is_cuda", self._as_on_cuda(Tensor.is_cuda, lambda: True))
        for kind in _TENSOR_TYPES.split():
            yield replaced(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
        yield wrapped(torch, "set_default_tensor_type", lambda stock, x: stock(self._on_cpu(x)))
        yield wrapped(*watching.DEFAULT_DEVICE, self._move)
        yield wrapped(torch.serialization, "default_restore_location", self._restore)
        yield wrapped(torch.amp.GradScaler, "__init__", self._build_scaler)
        yield wrapped(torch.autocast, "__init__", self._build_autocast)
        yield replaced(torch, "Generator", self._generator_class())

    def _on_cpu(self, device: Any) -> Any:
        """Map a device, or a type name like "torch.cuda.HalfTensor". All else stays as it is."""
        if isinstance(device, str) and device.startswith("torch.cuda."):
            self._has_used_cuda = True
            return device.replace(".cuda", "")
        is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        if is_named or type(device) is int:
            self._has_used_cuda = True
            return _CPU
        return device

    def _make(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = self._on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return stock(*args, **kwargs)

    def _move(self, stock: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self._on_cpu(args[0]), *args[1:])
        return self._make(stock, subject, *args, **kwargs)

    def _stay(self, stock: Any, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_used_cuda = True
        if "memory_format" in kwargs:
            return subject.to(memory_format=kwargs["memory_format"])
        return subject

    def _restore(self, stock: Callable[..., Any], storage: Any, location: str) -> Any:
        return stock(storage, str(self._on_cpu(location)))

    def _as_on_cuda(self, stock: Any, answer: Callable[[], Any]) -> property:
        def get(tensor: Tensor) -> Any:
            is_told = self._has_used_cuda and is_users(sys._getframe(1).f_code.co_filename)
            return answer() if is_told and tensor.is_cpu else stock.__get__(tensor)

        return property(get)

    def _build_scaler(
        self,
        stock: Callable[..., Any],
        scaler: Any,
        device: Any = "cuda",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stock(scaler, "cpu" if str(device).startswith("cuda") else device, *args, **kwargs)

    def _build_autocast(
        self, stock: Callable[..., Any], block: Any, device_type: Any, *args: Any, **kwargs: Any
    ) -> None:
        """On a GPU, `autocast("cpu")` does nothing to the model. So it must not here either."""
        if device_type == "cpu" and self._has_used_cuda and _is_spelled_out_by_user():
            device_type = _IDLE_DEVICE
        stock(block, device_type, *args, **kwargs)

    def _generator_class(self) -> type:
        stock, on_cpu = torch.Generator, self._on_cpu

        class SameInstances(type(stock)):  # type: ignore[misc]
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, stock)

        class Generator(stock, metaclass=SameInstances):  # type: ignore[misc,valid-type]
            def __new__(cls, device: Any = "cpu") -> Any:
                return stock(on_cpu(device))

        return Generator


def _factories() -> Iterator[tuple[Any, str]]:
    """Yield each function and method of torch that takes a `device` keyword."""
    for name in sorted(watching.ops_that_take_a_device() - {"to"} | _FACTORIES_WITHOUT_AN_OP):
        for owner in (torch, torch.fft, Tensor):
            function = getattr(owner, name, None)
            if not name.startswith("_") and callable(function) and not isinstance(function, type):
                yield owner, name


def _cuda_device() -> torch.device:
    return torch.device("cuda", current_device())


def _is_spelled_out_by_user() -> bool:
    """Return whether the caller wrote "cpu". One that asked a library may have been told so."""
    file = calling_file()
    return is_users(file) and any(
        x in "".join(linecache.getlines(file)) for x in ('"cpu"', "'cpu'")
    )
