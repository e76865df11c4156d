"""Find a task's modules by name, and wrap their `forward` without renaming any parameter."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from amp_zoo.errors import UserError, first_few, nearest

T = TypeVar("T")


def matching(named: Mapping[str, T], pattern: str, key: str) -> dict[str, T]:
    """Return the entries that a name or glob matches. If there are none, refuse the config key."""
    if found := {name: x for name, x in named.items() if fnmatchcase(name, pattern)}:
        return found
    parent, _, last = pattern.rpartition(".")
    while parent and parent not in named:
        parent = parent.rpartition(".")[0]
    inside = [
        name.rpartition(".")[2] for name in named if name and name.rpartition(".")[0] == parent
    ]
    elsewhere = [name for name in named if name.endswith(f".{last}")]
    hint = f" Did you mean '{elsewhere[0]}'?" if elsewhere else nearest(pattern, named)
    holds = f"{parent or 'The task'} has {first_few(inside, 10) or 'nothing inside'}"
    raise UserError(f"{key}: '{pattern}' matches no module. {holds}.{hint}")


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
