"""Put the tensors, modules and generators that are meant for CUDA on the CPU."""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.precision import torch_private
from amp_zoo.precision.tensors import is_dense
from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.fake_cuda.driver import current_device
from amp_zoo.probe.frames import calling_file, is_model_code, is_users
from amp_zoo.probe.memory import live_bytes
from amp_zoo.probe.patching import Patch, replaced, wrapped

_CPU = torch.device("cpu")
_FACTORIES_WITHOUT_AN_OP = {
    *("tensor", "as_tensor", "asarray", "new", "new_tensor", "sparse_coo_tensor"),
    *("fftfreq", "rfftfreq"),
}
_TENSOR_TYPES = "Float Half BFloat16 Double Byte Char Short Int Long Bool"
# No tensor is ever on this device, so its autocast does nothing.
_IDLE_DEVICE = "ipu"
_PROPERTY_DEPTH = 3  # frames of a library between the user's code and a tensor


class Placement:
    """Maps each request for a CUDA device to the CPU.

    Once something has been put "on CUDA", the user's own code is also told that its tensors are
    there, so that it takes the branches that it would on a GPU. Libraries are told the truth, as
    they would otherwise reach for kernels that are not there.
    """

    def __init__(self) -> None:
        self._has_used_cuda = False
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()  # the memory that `cpu()` gave

    def patches(self) -> Iterator[Patch]:
        for owner, name in _factories():
            yield wrapped(owner, name, self._make)
        yield wrapped(nn.Module, "to", self._move)
        yield wrapped(Tensor, "to", self._move_tensor)
        yield wrapped(
            Tensor, "cpu", lambda stock, x, **kwargs: self._fetched(stock(x, **kwargs), x)
        )
        yield wrapped(Tensor, "type", self._move)
        yield wrapped(Tensor, "cuda", self._stay)
        for owner in (torch.UntypedStorage, torch.TypedStorage):
            yield wrapped(owner, "cuda", self._stay)
        yield wrapped(Tensor, "pin_memory", lambda stock, tensor, *_, **__: tensor)
        yield wrapped(Tensor, "record_stream", lambda *_: None)
        yield replaced(Tensor, "device", self._as_on_cuda(Tensor.device, _cuda_device))
        yield replaced(Tensor, "is_cuda", self._as_on_cuda(Tensor.is_cuda, lambda: True))
        yield wrapped(Tensor, "get_device", self._get_device)
        for name in (f"{kind}Tensor" for kind in _TENSOR_TYPES.split()):
            yield replaced(torch.cuda, name, _TensorType(name, (), {"stock": getattr(torch, name)}))
        yield wrapped(torch.optim.Optimizer, "__init__", _never_capturable)
        yield wrapped(torch, "set_default_tensor_type", lambda stock, x: stock(self._on_cpu(x)))
        yield wrapped(*watching.DEFAULT_DEVICE, self._move)
        yield wrapped(torch.serialization, "default_restore_location", self._restore)
        yield wrapped(torch.amp.GradScaler, "__init__", self._build_scaler)
        yield wrapped(torch.autocast, "__init__", self._build_autocast)
        yield replaced(torch, "Generator", self._generator_class())

    def _on_cpu(self, device: Any) -> Any:
        """Map a device, or a type name like "torch.cuda.HalfTensor". All else stays as it is."""
        if isinstance(device, _TensorType):
            self._has_used_cuda = True
            return device.stock
        if isinstance(device, str) and device.startswith("torch.cuda."):
            self._has_used_cuda = True
            return device.replace(".cuda", "")
        is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        if is_named or type(device) is int:
            self._has_used_cuda = True
            return _CPU
        return device

    def _make(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if "device" in kwargs:
            kwargs["device"] = self._on_cpu(device)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        result = stock(*args, **kwargs)
        return result if kwargs.get("device") is device else _counted(result)

    def _move(self, stock: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and (device := self._on_cpu(args[0])) is not args[0]:
            return _counted(self._make(stock, subject, device, *args[1:], **kwargs))
        return self._make(stock, subject, *args, **kwargs)

    def _move_tensor(
        self, stock: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        device = kwargs.get("device", args[0] if args else None)
        result = self._move(stock, x, *args, **kwargs)
        if isinstance(device, str | torch.device) and str(device) == "cpu":
            # A library is told that all is on the CPU, so its `to(x.device)` means to stay.
            return self._fetched(result, x) if is_users(calling_file()) else result
        is_sent = result is x and self._on_cpu(device) is _CPU and self._is_on_host(x)
        return x.clone() if is_sent else result

    def _stay(self, stock: Any, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_used_cuda = True
        subject = subject.clone() if self._is_on_host(subject) else subject
        if "memory_format" in kwargs:
            return subject.to(memory_format=kwargs["memory_format"])
        return _counted(subject)

    def _fetched(self, result: Tensor, x: Tensor) -> Tensor:
        """Copy what is fetched from the device. A snapshot of the weights must not follow them."""
        if not (self._has_used_cuda and is_model_code(calling_file()) and is_dense(x)):
            return result
        if result is x and not self._is_on_host(x):
            result = x.clone()
        if not torch_private.is_transformed(result):
            self._on_host.add(result.untyped_storage())
        return result

    def _is_on_host(self, x: Any) -> bool:
        if not (self._on_host and isinstance(x, Tensor) and is_dense(x)):
            return False
        return not torch_private.is_transformed(x) and x.untyped_storage() in self._on_host

    def _get_device(self, stock: Callable[..., int], x: Tensor) -> int:
        return current_device() if self._has_used_cuda and is_users(calling_file()) else stock(x)

    def _restore(self, stock: Callable[..., Any], storage: Any, location: str) -> Any:
        return stock(storage, str(self._on_cpu(location)))

    def _as_on_cuda(self, stock: Any, answer: Callable[[], Any]) -> property:
        def get(tensor: Tensor) -> Any:
            is_told = self._has_used_cuda and _is_asked_by_user(sys._getframe(1))
            is_told = is_told and tensor.is_cpu and not self._is_on_host(tensor)
            return answer() if is_told else stock.__get__(tensor)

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
        if self._has_used_cuda and _is_literal_cpu(device_type) and is_users(calling_file()):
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


class _TensorType(type):
    """Stands in for an old tensor class like `torch.cuda.FloatTensor`."""

    stock: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.stock(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.stock)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.stock, name)


def _counted(sent: Any) -> Any:
    """Count a tensor or a module that has been put on the device."""
    is_module = isinstance(sent, nn.Module)
    live_bytes.add([*sent.parameters(), *sent.buffers()] if is_module else [sent])
    return sent


def _never_capturable(
    stock: Callable[..., Any], optimizer: Any, params: Any, defaults: Any
) -> None:
    """Only CUDA graphs need `capturable`, and a CPU refuses it."""
    stock(
        optimizer,
        params,
        defaults | {"capturable": False} if "capturable" in defaults else defaults,
    )


def _factories() -> Iterator[tuple[Any, str]]:
    """Yield each function and method of torch that takes a `device` keyword."""
    for name in sorted(watching.ops_that_take_a_device() - {"to"} | _FACTORIES_WITHOUT_AN_OP):
        for owner in (torch, torch.fft, Tensor):
            function = getattr(owner, name, None)
            if not name.startswith("_") and callable(function) and not isinstance(function, type):
                yield owner, name


def _cuda_device() -> torch.device:
    return torch.device("cuda", current_device())


def _is_asked_by_user(frame: FrameType) -> bool:
    """Return whether the user's code wants a tensor's device, itself or by `model.device`."""
    if is_users(frame.f_code.co_filename):
        return True
    for _ in range(_PROPERTY_DEPTH):
        if (caller := frame.f_back) is None:
            break
        if is_users(caller.f_code.co_filename):
            return frame.f_code.co_name == "device"
        frame = caller
    return False


def _is_literal_cpu(device_type: Any) -> bool:
    """Return whether this is the literal "cpu", and not the `type` of a device from a library.

    Libraries are told that all is on the CPU. Python keeps one copy of each such literal, whereas
    torch makes a new string for `device.type`.
    """
    return device_type is sys.intern("cpu")
