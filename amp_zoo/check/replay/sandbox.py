"""Keep a replay from touching the script: its gradients, its hooks' lists and its other ranks."""

import contextlib
import inspect
import io
import random
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_zoo.check.callers import is_users
from amp_zoo.check.patching import replaced
from amp_zoo.check.replay.replay import Replay
from amp_zoo.diagnosis.diagnose import neutral_state
from amp_zoo.diagnosis.snapshot import Snapshot
from amp_zoo.diagnosis.variables import variables_of
from amp_zoo.precision.cpu.emulation import emulation
from amp_zoo.precision.torch_private import watching

_DEPTH, _MOST_ITEMS = 4, 1000
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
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
    """Save what a forward pass may change outside its module: globals, a hook's list, a cache."""
    snapshot, objects = Snapshot(), replay.constants
    modules = list(replay.root.modules())
    functions = [hook for module in modules for hook in watching.hooks_of(module)]
    objects += [x.__self__ for x in functions if hasattr(x, "__self__")]
    # A plain object that a module holds, such as a meter. Its own lists are restored anyway.
    objects += [x for module in modules for x in vars(module).values() if _is_users(type(x))]
    for cls in filter(_is_users, {x for module in modules for x in type(module).__mro__}):
        members = {name: x for name, x in vars(cls).items() if not name.startswith("__")}
        snapshot.add_names(cls, members)
        functions += members.values()
        objects += members.values()
    seen = set()
    while functions:
        function = functions.pop()
        variables = variables_of(function) if callable(function) else {}
        function = inspect.unwrap(getattr(function, "__func__", function))
        if id(function) in seen:
            continue
        seen.add(id(function))
        objects += variables.values()
        if inspect.isfunction(function) and is_users(function.__code__.co_filename):
            own = function.__globals__
            snapshot.add_names(_Namespace(own), own.keys() & variables.keys())
            functions += filter(inspect.isfunction, variables.values())
    _add_all(snapshot, objects, _DEPTH)
    return snapshot


class _Namespace:
    """An object whose attributes are the entries of a dict, such as a script's globals."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


def _is_users(cls: type) -> bool:
    methods = [x for x in vars(cls).values() if inspect.isfunction(x)]
    codes = [getattr(inspect.unwrap(x), "__code__", x.__code__) for x in methods[:3]]
    return any(is_users(x.co_filename) for x in codes)


def _add_all(snapshot: Snapshot, values: Iterable[Any], depth: int) -> None:
    for value in values:
        if isinstance(value, _GENERATORS):
            snapshot.add(value)
        if depth == 0 or isinstance(value, Tensor | nn.Module | type | type(torch)):
            continue
        held = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if isinstance(held, dict | list) and len(held) <= _MOST_ITEMS:
            snapshot.add_container(held)
            _add_all(snapshot, list(held.values() if isinstance(held, dict) else held), depth - 1)
