"""Tell whose code is calling: the user's, a library's, or torch's and ours."""

import functools
import sys
from collections.abc import Iterator
from types import FrameType

from amp_zoo.diagnosis import source
from amp_zoo.diagnosis.source import Line

UNKNOWN = Line("unknown", 0)


@functools.cache
def is_users(file: str) -> bool:
    """Return whether a file is the user's own, and not of an installed package."""
    return source.is_model_code(file) and not Line(file, 0).is_in_library


def users_frames() -> Iterator[FrameType]:
    """Yield the user's frames, the innermost first. Those of libraries, if there are none."""
    frames = [x for x in source.current_frames() if source.is_model_code(x.f_code.co_filename)]
    yield from [x for x in frames if is_users(x.f_code.co_filename)] or frames


def users_line() -> Line:
    """Return the innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or next(users_frames(), None)
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else UNKNOWN


def nearest_line() -> Line:
    """Return the innermost running line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not source.is_model_code(frame.f_code.co_filename):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else UNKNOWN


def calling_file() -> str:
    """Return the file whose call one of our wrappers is answering."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__", "") in _OUR_WRAPPERS:
        frame = frame.f_back
    return frame.f_code.co_filename


_OUR_WRAPPERS = ("amp_zoo.check", "amp_zoo.check.fake_cuda")
