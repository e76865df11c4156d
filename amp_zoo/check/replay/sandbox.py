"""Keep a replay from touching the script: its gradients, its hooks' lists and its other ranks."""

import contextlib
import io
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_zoo.check.patching import replaced
from amp_zoo.check.replay.replay import Replay
from amp_zoo.diagnosis.diagnose import neutral_state
from amp_zoo.diagnosis.snapshot import Snapshot
from amp_zoo.diagnosis.variables import variables_of
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.torch_private import watching

_DEPTH, _MOST_ITEMS = 4, 1000
_COLLECTIVES = """
    allreduce allgather _allgather_base broadcast reduce reduce_scatter _reduce_scatter_base
    alltoall alltoall_base gather scatter barrier send recv
"""


@contextlib.contextmanager
def sandbox(replay: Replay) -> Iterator[Snapshot]:
    """Set the process up for replays. Restore the snapshot that it yields after each one.

    The diagnoser restores the modules and the global random generators itself.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(neutral_state(torch.device(replay.device_type)))
        if replay.device_type == "cpu":
            undo.enter_context(emulation.switched(True))
        # On the same memory, but without the gradients and the hooks, such as those of DDP.
        replay.aliases = {id(x): _alias(x) for x in replay.root.parameters()}
        undo.enter_context(watching.parameters_replaced(replay.root, replay.aliases))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        if dist.is_available() and dist.is_initialized():
            # The other ranks make other passes, so a collective would wait for ever.
            undo.enter_context(replaced(dist, "is_initialized", lambda: False))
            for name in _COLLECTIVES.split():
                undo.enter_context(replaced(dist.ProcessGroup, name, _refuse_collective))
        snapshot = _outside_state(replay)
        undo.callback(snapshot.restore)
        yield snapshot


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:  # quantised or sharded: its class does the work
        return parameter
    values = parameter.data.clone() if parameter.is_inference() else parameter.data
    alias = nn.Parameter(values, parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def _refuse_collective(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("the forward pass communicates with other ranks")


def _outside_state(replay: Replay) -> Snapshot:
    """Save what hooks write into, and the objects among the arguments, such as a cache."""
    objects = replay.constants
    for module in replay.root.modules():
        for hook in watching.hooks_of(module):
            objects += [getattr(hook, "__self__", hook), *variables_of(hook).values()]
        # A plain object that a module holds, such as a meter. Its own lists are restored anyway.
        objects += [x for x in vars(module).values() if _is_users_object(x)]
    snapshot = Snapshot()
    _add_all(snapshot, objects, _DEPTH)
    return snapshot


def _is_users_object(value: Any) -> bool:
    return type(value).__module__ == "__main__"


def _add_all(snapshot: Snapshot, values: Iterable[Any], depth: int) -> None:
    for value in values:
        if isinstance(value, torch.Generator):
            snapshot.add(value)
        if depth == 0 or isinstance(value, Tensor | nn.Module | type | type(torch)):
            continue
        held = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if isinstance(held, dict | list) and len(held) <= _MOST_ITEMS:
            snapshot.add_container(held)
            _add_all(snapshot, list(held.values() if isinstance(held, dict) else held), depth - 1)
