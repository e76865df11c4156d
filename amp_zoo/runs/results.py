"""Tell the results that a run wrote from a user's own files, so that none of those is lost."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from amp_zoo.errors import UserError
from amp_zoo.runs.storage import WRITE_LISTENER


@dataclasses.dataclass(frozen=True)
class Results:
    """The files, and folders of files, that one mode writes into a run's folder.

    A hidden list has the size and time of each that the run wrote. The same command may write them
    again, unless someone has changed one or put another among them.
    """

    folder: Path
    paths: Sequence[Path]

    def files(self) -> list[Path]:
        """Return the files that are there now."""
        files = [x for x in self.paths if not x.is_dir() and os.path.lexists(x)]
        for path in self.paths:
            for parent, subfolders, names in os.walk(path):
                links = [name for name in subfolders if Path(parent, name).is_symlink()]
                files += [Path(parent, x) for x in (*names, *links) if not x.startswith(".")]
        return files

    def refuse_foreign_files(self) -> None:
        if foreign := self._unlisted():
            raise UserError(
                f"This run could overwrite {foreign[0]}, which it did not write, or which has been "
                "changed since. Choose another output_dir."
            )

    @contextlib.contextmanager
    def noted_as_written(self) -> Iterator[None]:
        """List each result as it is written, so that the list also outlives a killed process."""
        token = WRITE_LISTENER.set(self._note)
        try:
            yield
        finally:
            WRITE_LISTENER.reset(token)
            for file in self._unlisted():  # a user's task writes its files as it likes
                self._note(file, file.lstat())

    def _note(self, file: Path, status: os.stat_result) -> None:
        if any(file.is_relative_to(path) for path in self.paths):
            # Without the entry, the same command is only refused.
            with contextlib.suppress(OSError), self._list_file.open("ab") as entries:
                entries.write(b"\n" + self._entry(file, status))  # the last may have been cut

    def _unlisted(self) -> list[Path]:
        entries = set()
        with contextlib.suppress(OSError):
            entries = set(self._list_file.read_bytes().splitlines())
        return [file for file in self.files() if self._entry(file, file.lstat()) not in entries]

    def _entry(self, file: Path, status: os.stat_result) -> bytes:
        name = file.relative_to(self.folder).as_posix()
        return json.dumps([name, status.st_size, status.st_mtime_ns]).encode()

    @property
    def _list_file(self) -> Path:
        return self.folder / ".written"
