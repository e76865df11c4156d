"""Find the line of source code that called an op, and the user's line that led there."""

import dataclasses
import functools
import inspect
import itertools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

_PACKAGE = Path(__file__).parent.parent
# The tasks, networks and data code are models like any user's. The rest of amp_zoo is ours.
_MODEL_CODE = tuple(f"{_PACKAGE / name}{os.sep}" for name in ("tasks", "networks", "data"))
_SKIPPED = (f"{_PACKAGE}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", "<frozen")
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")


@dataclasses.dataclass(frozen=True)
class Line:
    """A place in source code. `columns` tells the ops of one line apart."""

    file: str
    number: int
    columns: tuple[int | None, ...] = ()

    def __str__(self) -> str:
        return f"{_path_in_library(self.file) or Path(self.file).name}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def is_in_library(self) -> bool:
        return _path_in_library(self.file) is not None


def current_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_lines(places: Iterable[tuple[CodeType, int]]) -> tuple[Line | None, Line | None]:
    """Return the innermost line of model code and, if that is a library's, the user's own line.

    `places` are (code, instruction offset) pairs, the innermost first.
    """
    lines = (_line_at(code, offset) for code, offset in places if is_model_code(code.co_filename))
    line = next(lines, None)
    if line is None or not line.is_in_library:
        return line, None
    return line, next((x for x in lines if not x.is_in_library), None)


def places_of(frames: Iterable[FrameType]) -> Iterator[tuple[CodeType, int]]:
    return ((frame.f_code, frame.f_lasti) for frame in frames)


def traceback_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames that an exception passed, innermost first, with instruction offsets."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return frames[::-1]


def causes_of(error: BaseException) -> list[BaseException]:
    """Return an exception and those during which it was raised, as when Hydra exits for one."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


@functools.cache
def is_model_code(file: str) -> bool:
    """Return whether a file is the user's or a library's: not torch's, Python's or ours."""
    if file.startswith(_SKIPPED):
        return file.startswith(_MODEL_CODE)
    return not file.startswith(_STANDARD_LIBRARY) or _path_in_library(file) is not None


@functools.cache
def _path_in_library(file: str) -> str | None:
    """Return a path like "kornia/color/hsv.py" for a file of an installed package."""
    match = None if file.startswith(_MODEL_CODE) else _INSTALLED.match(file)
    return match[1].replace("\\", "/") if match else None


def _line_at(code: CodeType, offset: int) -> Line:
    # Equal code in two files compares as equal, so the file is part of the cache's key.
    return _cached_line(code.co_filename, code, offset)


@functools.lru_cache(maxsize=8192)
def _cached_line(file: str, code: CodeType, offset: int) -> Line:
    number, *columns = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    return Line(file, number or code.co_firstlineno, tuple(columns))
