"""On a CPU, two kernels that are slow on small feature maps run as plain matrix products.

They are replaced below autograd, so models, dtypes and saved tensors stay as they are.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from amp_zoo.engine.small_maps import convolution, roi_align
from amp_zoo.precision.emulation import emulation
from amp_zoo.precision.torch_private import kernel_replaced


@contextlib.contextmanager
def small_maps_as_products(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Enter it before the precision's policy, whose emulation builds on these kernels."""
    products: dict[str, Callable[..., Any]] = {}
    if any(map(convolution.is_large_matrix, model.parameters())):  # all others pay for the detour
        products["aten::convolution"] = convolution.forward
        products["aten::convolution_backward"] = convolution.backward
    if "torchvision" in sys.modules:
        products["torchvision::_roi_align_backward"] = roi_align.backward
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(emulation.switched(False))
            for name, product in products.items():
                stack.enter_context(_replaced(name, product))
        yield


def _replaced(name: str, product: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Where `product` returns None, the stock kernel runs."""
    stock = torch.library.get_kernel(name, "CPU")

    def kernel(keyset: Any, *args: Any) -> Any:
        result = product(*args)
        return stock.call_boxed(keyset, *args) if result is None else result

    return kernel_replaced(name, "CPU", kernel, with_keyset=True)
