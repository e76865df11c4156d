"""Keep the ranks' copies of a task equal: all-reduce the gradients, and broadcast the buffers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_zoo.distributed import ranks
from amp_zoo.precision.torch_private import remove_ddp_hooks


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


class GradientAverager:
    """All-reduces the gradients once a step, however many backward passes the step has.

    DistributedDataParallel (DDP) reduces only in a backward pass that follows a call of its own.
    Here it wraps not the task but a zero that depends on all parameters. Earlier passes then stay
    local, as under `no_sync()`, and the task needs no wrapper. In one process it does nothing.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._ddp: DistributedDataParallel | None = None
        self._is_attached = False
        if ranks.world_size() > 1:
            trained = [parameter for parameter in parameters if parameter.requires_grad]
            # DDP may warn of `find_unused_parameters`, but its search of this graph costs nothing.
            self._ddp = DistributedDataParallel(_Touching(trained), find_unused_parameters=True)

    def attach(self, loss: Tensor) -> Tensor:
        """Add a zero to the step's last loss, which makes its backward pass all-reduce gradients.

        Call `finish` after that pass.
        """
        self._is_attached = True
        return loss if self._ddp is None else loss + self._ddp()

    def finish(self) -> None:
        """All-reduce the gradients now, unless the last backward pass has done so."""
        if self._ddp is not None and not self._is_attached:
            self._ddp().backward()
        self._is_attached = False

    def close(self) -> None:
        """Take DDP's hooks off the parameters. Nothing is all-reduced after this.

        Left to the garbage collector, DDP may be freed inside its own hook, and then deadlocks.
        """
        if self._ddp is not None:
            remove_ddp_hooks(self._ddp)
            self._ddp = None


@torch.no_grad()
def broadcast_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with the main rank's, in one broadcast for each dtype."""
    if ranks.world_size() == 1:
        return
    by_dtype = defaultdict(list)
    for tensor in tensors:
        if tensor.layout == torch.strided:
            by_dtype[tensor.dtype].append(tensor)
        else:  # a sparse tensor's size may differ between ranks
            tensor.copy_(ranks.on_main(tensor.cpu))
    for same in by_dtype.values():
        flat = torch.cat([tensor.flatten() for tensor in same])
        dist.broadcast(flat, src=0)
        if not ranks.is_main():
            for tensor, values in zip(same, flat.split([x.numel() for x in same]), strict=True):
                tensor.copy_(values.view(tensor.shape))


def broadcast_state(model: nn.Module) -> None:
    """Give every rank the main rank's parameters and buffers."""
    broadcast_from_main([*model.parameters(), *model.buffers()])


def from_all_ranks(tensor: Tensor) -> Tensor:
    """All-gather `tensor`: stack each rank's along a new first axis. All ranks must call it."""
    if ranks.world_size() == 1:
        return tensor[None]
    copies = [torch.empty_like(tensor) for _ in range(ranks.world_size())]
    dist.all_gather(copies, tensor.contiguous())
    return torch.stack(copies)
