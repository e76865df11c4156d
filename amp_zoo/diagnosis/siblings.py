"""Find the modules that play the same role in repeated blocks, and name them by a glob."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def has_same_class(modules: Mapping[str, nn.Module], first: str, second: str) -> bool:
    return type(modules[first]).__name__ == type(modules[second]).__name__  # fp32 sets swap classes


def are_siblings(modules: Mapping[str, nn.Module], first: str, second: str) -> bool:
    """Return whether two modules have the same class, and the same role in a repeated block."""
    if not has_same_class(modules, first, second):
        return False
    role, other_role = first.rpartition(".")[2], second.rpartition(".")[2]
    if role.isdigit():
        return _INDEX.sub("*", first) == _INDEX.sub("*", second)
    return role == other_role and bool(_INDEX.search(first))


def as_patterns(modules: Mapping[str, nn.Module], name: str, group: Sequence[str]) -> list[str]:
    """Return patterns for `name` and its siblings in `group`.

    That is the narrowest glob which matches them and no other kind of module, or else their names.
    """
    names = list(dict.fromkeys([name, *(x for x in group if are_siblings(modules, x, name))]))
    for pattern in _globs(name) if len(names) > 1 else ():
        matched = [x for x in modules if fnmatchcase(x, pattern)]
        if set(names) <= set(matched) and all(are_siblings(modules, x, name) for x in matched):
            return [pattern]
    return list(map(glob.escape, names))


def _globs(name: str) -> Iterator[str]:
    """Yield ever wider globs: a.3.b.1.c gives a.*.b.1.c, a.*.b.*.c and *.c."""
    escaped = glob.escape(name)
    for count in range(1, len(_INDEX.findall(name)) + 1):
        yield _INDEX.sub("*", escaped, count)
    yield f"*.{escaped.rpartition('.')[2]}"
