"""Run a script or a module as Python would, show its errors as Python would, and end it at once."""

import builtins
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import multiprocessing
import os
import runpy
import sys
import traceback
import types
import zipfile
from pathlib import Path
from typing import NoReturn

from amp_zoo.errors import UserError, require_path

_PACKAGE = Path(__file__).parent.parent
_OUR_FILES = (str(_PACKAGE / "check"), str(_PACKAGE / "precision"), "<frozen runpy>")
_replaced_main: list[types.ModuleType] = []  # ours, which must outlive its place in sys.modules


def require_runnable(target: str, is_module: bool) -> None:
    """Refuse a script that is not there, before anything slow is imported."""
    if not is_module:
        require_path(Path(target), "The script")
    elif importlib.util.find_spec(target.partition(".")[0] or "-") is None:
        raise UserError(f"No module is named {target}.")


def run(target: str, arguments: list[str], is_module: bool) -> None:
    """Run `python target arguments`, or `python -m target arguments`, in this process."""
    sys.argv = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    path = Path(target).absolute()
    # `python -m` has put the working folder first, where `python script.py` puts the script's.
    if not sys.flags.safe_path:
        del sys.path[0]
    if path.is_dir() or zipfile.is_zipfile(path):
        runpy.run_path(str(path), run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, str(path.resolve().parent))
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    main = types.ModuleType("__main__")
    vars(main).update(__file__=str(path), __loader__=loader, __cached__=None, __builtins__=builtins)
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))


def show_error(error: BaseException) -> None:
    """Print what Python would for an error that ends a script, without our own frames."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    shown: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    first = shown
    while shown is not None:
        shown.stack[:] = [x for x in shown.stack if not _is_ours(x)]
        shown = shown.__cause__ or shown.__context__
    assert first is not None
    first.print(file=sys.stderr)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    is_tap = frame.filename.endswith("eval_frame.py") and frame.name == "_fn"
    return is_tap or frame.filename.startswith(_OUR_FILES)


def end_process(exit_code: int) -> NoReturn:
    """Exit without unwinding the script.

    An exception would run its `finally` blocks and `atexit` functions, which often save a last
    checkpoint: here, a barely trained one over the real one.
    """
    for child in multiprocessing.active_children():  # DataLoader workers
        child.terminate()
    for value in gc.get_objects():  # so that its logs end with their last line
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                value.flush()
    if sys.__stdout__ and sys.__stdout__.isatty():
        os.write(1, b"\x1b[?25h")  # a progress bar may have hidden the cursor
    os._exit(exit_code)
