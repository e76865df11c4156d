"""Tell the results that a run wrote from a user's own files, so that none of those is lost."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from amp_zoo.errors import UserError
from amp_zoo.runs.storage import DiskFull, atomic_write


@dataclasses.dataclass(frozen=True)
class Results:
    """The files, and folders of files, that one mode writes into a run's folder.

    A hidden list has the size and time of each that the run wrote. The same command may write them
    again, unless someone has changed one or put another among them.
    """

    folder: Path
    paths: Sequence[Path]

    def files(self) -> dict[str, list[int]]:
        """Return the size and the time of the last change of each file that is there."""
        files = [x for x in self.paths if not x.is_dir() and os.path.lexists(x)]
        for path in self.paths:
            for parent, subfolders, names in os.walk(path):
                links = [name for name in subfolders if Path(parent, name).is_symlink()]
                files += [Path(parent, x) for x in (*names, *links) if not x.startswith(".")]
        states = {file.relative_to(self.folder).as_posix(): file.lstat() for file in files}
        return {name: [state.st_size, state.st_mtime_ns] for name, state in states.items()}

    def refuse_foreign_files(self) -> None:
        written = {}
        with contextlib.suppress(OSError, ValueError):
            written = json.loads(self._list_file.read_bytes())
        for name, state in self.files().items():
            if written.get(name) != state:
                raise UserError(
                    f"This run could overwrite {self.folder / name}, which it did not write, or "
                    "which has been changed since. Choose another output_dir."
                )

    @contextlib.contextmanager
    def noted_as_written(self) -> Iterator[None]:
        """List the files as this run's own when the block ends, however it does."""
        try:
            yield
        finally:
            if files := self.files():
                # Without the list, the same command is only refused.
                with (
                    contextlib.suppress(DiskFull, UserError),
                    atomic_write(self._list_file) as file,
                ):
                    file.write(json.dumps(files).encode())

    @property
    def _list_file(self) -> Path:
        return self.folder / ".written.json"
