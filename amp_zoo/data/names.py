"""Look names up whose spelling has changed between operating systems.

Windows and macOS ignore case, so a wrong one goes unnoticed there. macOS may also store é as an e
and an accent, where the others store one character. Windows allows no colon, and its archives
may leave names on Linux that are not UTF-8.
"""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from amp_zoo.errors import UserError

T = TypeVar("T")

_NOT_UTF_8 = re.compile("[\udc80-\udcff]")  # Python's stand-ins for such bytes
_NOT_ON_WINDOWS = re.compile('[:*?"<>|]')
# Roboflow exports cat.png as cat_png.rf.<hash>.jpg, and each augmented copy under another hash.
_SUFFIX = re.compile(r"(_[a-z]{3,4}\.rf\.[0-9a-f]+)?\.(3g[p2]|[a-z]\w{1,3})$")


def composed(name: str) -> str:
    """Return a name with each accent and its letter as one character."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Return what all spellings of a name have in common."""
    name = _NOT_UTF_8.sub(lambda byte: os.fsencode(byte[0]).decode("cp1252", "replace"), name)
    return _NOT_ON_WINDOWS.sub("_", composed(composed(name).casefold()))


def origin(name: str) -> str:
    """Return what stays of an image's name when it is converted to another format."""
    return _SUFFIX.sub("", folded(name))


class Spellings(Generic[T]):
    """A mapping whose keys are also found under another spelling. The exact one comes first."""

    def __init__(self, items: Mapping[str, T]) -> None:
        self._items = items

    def get(self, name: str) -> T | None:
        if name in self._items:
            return self._items[name]
        alike = self._by_folded_name.get(folded(name), [])
        alike = [x for x in alike if composed(x) == composed(name)] or alike
        if len(alike) > 1:
            raise UserError(f"{name} could mean {' or '.join(sorted(alike))}. Rename one.")
        return self._items[alike[0]] if alike else None

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._items:
            names[folded(name)].append(name)
        return names


class FileFinder:
    """Finds files below a root under any spelling. Each folder is listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[tuple[str, bool], Spellings[str]] = {}

    def find(self, parts: Sequence[str]) -> str | None:
        """Return the path below the root as it is spelled on disk, or None if it is no file."""
        found = ""
        for number, part in enumerate(parts, 1):
            name = part if part == ".." else self._listing(found, number == len(parts)).get(part)
            if name is None:
                return None
            found = f"{found}/{name}" if found else name
        return found or None

    def _listing(self, folder: str, of_files: bool) -> Spellings[str]:
        if (folder, of_files) not in self._listings:
            try:
                with os.scandir(self.root / folder) as entries:
                    names = [x.name for x in entries if (x.is_file() if of_files else x.is_dir())]
            except (FileNotFoundError, NotADirectoryError):
                names = []
            except OSError as error:
                raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
            self._listings[folder, of_files] = Spellings({name: name for name in names})
        return self._listings[folder, of_files]
