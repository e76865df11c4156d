"""Find a task's modules by name, and wrap their `forward` without renaming any parameter."""

import contextlib
import difflib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from amp_zoo.engine.task import Task
from amp_zoo.errors import UserError, first_few
from amp_zoo.settings.trees import is_within

log = logging.getLogger(__name__)

T = TypeVar("T")


def matching(task: nn.Module, named: Mapping[str, T], pattern: str, key: str) -> dict[str, T]:
    """Return the entries that a name or glob matches. If there are none, refuse the config key.

    If it matches no real name, an alias at its start is replaced by each name that it stands for.
    """
    aliases = task.module_aliases if isinstance(task, Task) else {}
    real = [
        name + pattern.removeprefix(alias)
        for alias, names in aliases.items()
        if is_within(pattern, alias)
        for name in names
        if name in named
    ]
    for patterns in ([pattern], real):
        if found := {n: x for n, x in named.items() if any(fnmatchcase(n, p) for p in patterns)}:
            if patterns is real:
                log.info("%s: %s is %s.", key, pattern, ", ".join(real))
            return found
    raise UserError(f"{key}: '{pattern}' matches no module. {_advice(named, [*real, pattern][0])}")


def _advice(named: Mapping[str, Any], pattern: str) -> str:
    """List what the pattern's nearest existing parent holds, and suggest a name."""
    parent, _, last = pattern.rpartition(".")
    while parent and parent not in named:
        parent = parent.rpartition(".")[0]
    inside = [
        name.rpartition(".")[2] for name in named if name and name.rpartition(".")[0] == parent
    ]
    elsewhere = [name for name in named if name.endswith(f".{last}")]
    # Only the last word counts, and "decoder" must not pass for a slip of "encoder".
    near = difflib.get_close_matches(last, inside, n=1, cutoff=0.75)
    meant = [*elsewhere, *(f"{parent}.{name}".lstrip(".") for name in near)]
    holds = f"{parent or 'The task'} has {first_few(inside, 20) or 'nothing inside'}."
    return f"{holds} Did you mean '{meant[0]}'?" if meant else holds


@contextlib.contextmanager
def forward_wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a block, make `module.forward(...)` call `wrapper(module, plain_forward, ...)`."""
    own = vars(module).get("forward")
    # Unlike a closure, a partial follows `copy.deepcopy` to the copy, such as a teacher.
    vars(module)["forward"] = functools.partial(wrapper, module, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
