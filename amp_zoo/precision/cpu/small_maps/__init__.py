"""On a CPU, two kernels that are slow on small feature maps run as matmuls instead.

They are replaced below autograd, so models, dtypes and saved tensors stay as they are.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.cpu.small_maps import convolution, roi_align
from amp_zoo.precision.torch_private import kernel_replaced


@contextlib.contextmanager
def small_map_kernels(model: nn.Module, device: torch.device) -> Iterator[list[str]]:
    """Replace the kernels until the block ends, and yield their names. Other devices get none.

    Enter it before the precision's policy, whose emulation builds on these kernels.
    """
    if device.type != "cpu":
        yield []
        return
    kernels: dict[str, Callable[..., Any]] = {}
    if any(map(convolution.is_large_matrix, model.parameters())):  # else it would only cost time
        kernels["aten::convolution"] = convolution.forward
        kernels["aten::convolution_backward"] = convolution.backward
    if "torchvision" in sys.modules:
        kernels["torchvision::_roi_align_backward"] = roi_align.backward
    with contextlib.ExitStack() as stack:
        stack.enter_context(emulation.switched(False))
        for name, kernel in kernels.items():
            stack.enter_context(_replaced(name, kernel))
        yield list(kernels)


def _replaced(name: str, faster: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Make an op call `faster`, and its stock kernel where that returns None."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, *args: Any) -> Any:
        result = faster(*args)
        return stock.call_boxed(keyset, *args) if result is None else result

    return kernel_replaced(name, "CPU", kernel, with_keyset=True)
