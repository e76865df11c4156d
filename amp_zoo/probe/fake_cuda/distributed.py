"""Let a script that is written for NCCL and one GPU a process run on gloo."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import device_mesh

from amp_zoo.precision.torch_private import watching
from amp_zoo.probe.patching import replaced, wrapped


def patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    yield wrapped(nn.DataParallel, "__init__", _without_devices)
    yield wrapped(nn.parallel, "data_parallel", _call_on_one_device)
    if not dist.is_available():
        return
    yield wrapped(dist, "is_nccl_available", lambda stock: True)
    yield wrapped(dist, "init_process_group", _init_on_gloo)
    yield wrapped(dist, "new_group", _group_on_gloo)
    yield wrapped(device_mesh.DeviceMesh, "__init__", _mesh_on_cpu)
    yield wrapped(dist, "barrier", _barrier)
    yield wrapped(nn.parallel.DistributedDataParallel, "__init__", _without_devices)
    yield replaced(*watching.SYNC_BATCH_NORM_SETUP, lambda *_: None)  # it refuses a CPU
    yield wrapped(nn.SyncBatchNorm, "forward", _normalise_alone)


def _call_on_one_device(stock: Any, module: nn.Module, inputs: Any, *_: Any, **kwargs: Any) -> Any:
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    return module(*inputs, **kwargs.get("module_kwargs") or {})


def _init_on_gloo(stock: Callable[..., Any], backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_id", None)
    return stock("gloo", *args, **kwargs)


def _group_on_gloo(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **{k: x for k, x in kwargs.items() if k not in ("backend", "device_id")})


def _mesh_on_cpu(
    stock: Callable[..., Any], mesh: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    stock(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _barrier(stock: Callable[..., Any], *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
    return stock(*args[:2], **kwargs)


def _without_devices(
    stock: Callable[..., Any], wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    options = {k: x for k, x in kwargs.items() if k not in ("device_ids", "output_device")}
    stock(wrapper, module, *[None] * len(args[:2]), *args[2:], **options)


def _normalise_alone(stock: Callable[..., Any], module: nn.Module, x: Tensor) -> Tensor:
    """SyncBatchNorm has no CPU kernel, so each rank normalises its own batch."""
    with replaced(dist, "is_initialized", lambda: False):
        return stock(module, x)
