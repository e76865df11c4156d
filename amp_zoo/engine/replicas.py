"""Keep the ranks' copies of a task equal: one all-reduce of the gradients, and shared buffers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_zoo.engine import ranks


class _Touch(torch.autograd.Function):
    """A zero that depends on parameters, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class _Touching(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.touched = nn.ParameterList(parameters)

    def forward(self) -> Tensor:
        return _Touch.apply(*self.touched)


def gradient_averager(parameters: Sequence[nn.Parameter]) -> DistributedDataParallel | None:
    """Calling it gives a zero. The backward pass that this is part of averages all gradients.

    DistributedDataParallel reduces only after a call of its own, so earlier parts and micro-batches
    stay local, as under `no_sync`, and the task itself needs no wrapper.
    """
    if ranks.count() == 1:
        return None
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return DistributedDataParallel(_Touching(trained), find_unused_parameters=True)


@torch.no_grad()
def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if ranks.count() == 1:
        return
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for same in by_dtype.values():
        flat = torch.cat([tensor.flatten() for tensor in same])
        dist.broadcast(flat, src=0)
        if not ranks.is_first():
            for tensor, values in zip(same, flat.split([x.numel() for x in same]), strict=True):
                tensor.copy_(values.view(tensor.shape))


def copy_state_from_first(model: nn.Module) -> None:
    copy_from_first([*model.parameters(), *model.buffers()])


def from_all_ranks(tensor: Tensor) -> Tensor:
    """Stack each rank's `tensor`, in order, along a new first axis. All ranks must call it."""
    if ranks.count() == 1:
        return tensor[None]
    copies = [torch.empty_like(tensor) for _ in range(ranks.count())]
    dist.all_gather(copies, tensor.contiguous())
    return torch.stack(copies)
