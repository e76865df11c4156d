"""The script's files with some edits made, kept in memory. The user's own are never changed."""

import dataclasses
import difflib
import io
import json
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from amp_zoo.check.cures.edits import applied, lines_of
from amp_zoo.diagnosis.finding import Edit

_CELL = re.compile(r"(.*\.ipynb)\[(\d+)\]")


@dataclasses.dataclass(frozen=True)
class Draft:
    """The new content of each changed file, by its real path."""

    files: dict[Path, bytes] = dataclasses.field(default_factory=dict)

    def edited(self, edits: Sequence[Edit]) -> Self:
        """Return this draft with more edits, whose places are those of its own text."""
        files = dict(self.files)
        for name in dict.fromkeys(x.path for x in edits):
            own, cell = [x for x in edits if x.path == name], _CELL.fullmatch(name)
            path = Path(cell[1] if cell else name).resolve()
            old = files.get(path) or path.read_bytes()
            files[path] = _in_notebook(old, int(cell[2]), own) if cell else _in_python(old, own)
        return type(self)(files)

    def saved_in(self, folder: Path) -> dict[str, str]:
        """Write the files into a folder, and return their paths by those of the user's own."""
        copies = {x: folder / f"draft{n}{x.suffix}.txt" for n, x in enumerate(self.files)}
        for path, copy in copies.items():
            copy.write_bytes(self.files[path])
        return {str(path): str(copy) for path, copy in copies.items()}

    @property
    def folder(self) -> Path:
        """Where the diff applies: the working folder, unless a file lies outside it."""
        if all(x.is_relative_to(Path.cwd()) for x in self.files):
            return Path.cwd()
        return Path(os.path.commonpath([x.parent for x in self.files]))

    def diff(self) -> bytes:
        """Return a unified diff, for `patch -p1` or `git apply` in `folder`."""
        return b"".join(line for path in sorted(self.files) for line in self._diff_of(path))

    def _diff_of(self, path: Path) -> Iterator[bytes]:
        name = os.fsencode(path.relative_to(self.folder).as_posix())
        name += b"\t" * (b" " in name)  # which tells `patch` where the name ends
        old, new = (io.BytesIO(x).readlines() for x in (path.read_bytes(), self.files[path]))
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _in_python(content: bytes, edits: Sequence[Edit]) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    return applied(content.decode(encoding), edits).encode(encoding)


def _in_notebook(content: bytes, number: int, edits: Sequence[Edit]) -> bytes:
    notebook, old = json.loads(content), content.decode("utf-8-sig")
    # Jupyter, Colab and VS Code each save in their own way, which the diff must not change.
    styles: Any = ({"indent": x, "ensure_ascii": y} for x in (1, 2, None) for y in (False, True))
    style: Any = next(
        (x for x in styles if json.dumps(notebook, **x) == old.rstrip()), {"indent": 1}
    )
    cell = [x for x in notebook["cells"] if x["cell_type"] == "code"][number - 1]
    cell["source"] = lines_of(applied("".join(cell["source"]), edits))
    return (json.dumps(notebook, **style) + old[len(old.rstrip()) :]).encode()
