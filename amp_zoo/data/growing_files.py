"""Write a table or a JSON list piece by piece, so that a long video needs no more memory."""

import contextlib
import csv
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TextIO

from amp_zoo.errors import UserError
from amp_zoo.runs.storage import partial_path, put_in_place, write_error

log = logging.getLogger(__name__)

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class GrowingFile(contextlib.AbstractContextManager["GrowingFile"]):
    """A file that is hidden while its block writes it, and gets its name when the block ends.

    If the block fails, what was written is kept as `<stem>-partial`.
    """

    _write_errors: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, path: Path) -> None:
        self.path, self._hidden = path, partial_path(path)
        self._is_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            if kind is None:
                self._finish(self.path)
            elif self._is_open:
                with contextlib.suppress(OSError, UserError):  # the first error says why
                    self._finish(path := self._path_if_cut_short())
                    log.warning("%s has only the results so far.", path)
        finally:
            with contextlib.suppress(OSError):
                self._hidden.unlink()

    def _finish(self, path: Path) -> None:
        with self._writing():
            self._close()
            put_in_place(self._hidden, path)

    def _path_if_cut_short(self) -> Path:
        return self.path.with_stem(f"{self.path.stem}-partial")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Open the file if this is its first write, and name it in any error."""
        try:
            if not self._is_open:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._open()
                self._is_open = True
            yield
        except self._write_errors as error:
            raise write_error(f"write {self.path}", error) from error

    def _open(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


class _TextFile(GrowingFile):
    def _open(self) -> None:
        self._file: TextIO = self._hidden.open("w", encoding="utf-8", errors="replace", newline="")

    def _close(self) -> None:
        self._file.close()


class Table(_TextFile):
    """A CSV file. None is an empty cell, and no text can become a spreadsheet's formula."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        super().__init__(path)
        self._columns = columns

    def _open(self) -> None:
        super()._open()
        self._writer = csv.writer(self._file)
        self._writer.writerow(map(_inert, self._columns))

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        with self._writing():
            self._writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


class JsonList(_TextFile):
    """A JSON file that holds one list. Cut short, it keeps its name, unless a whole one has it."""

    def _open(self) -> None:
        super()._open()
        self._file.write("[")
        self._separator = ""

    def add(self, items: Iterable[object]) -> None:
        with self._writing():
            for item in items:
                self._file.write(self._separator + json.dumps(item, allow_nan=False))
                self._separator = ",\n"

    def _close(self) -> None:
        with self._file:
            self._file.write("]\n")

    def _path_if_cut_short(self) -> Path:
        return super()._path_if_cut_short() if self.path.exists() else self.path
