"""Run a script, a module or a notebook as Python would, and show its errors as Python would."""

import builtins
import contextlib
import gc
import importlib.machinery
import io
import os
import runpy
import sys
import traceback
import types
import zipfile
from pathlib import Path

from amp_zoo.check.runner.inside import drafted, notebook

_PACKAGE = Path(__file__).parents[3]
_OUR_FILES = (*(str(_PACKAGE / x) for x in ("check", "probe", "precision")), "<frozen runpy>")
_replaced_main: list[types.ModuleType] = []  # ours, which must outlive its place in sys.modules


def run(target: str, arguments: list[str], is_module: bool) -> None:
    """Run `python target arguments`, or `python -m target arguments`, in this process."""
    sys.argv = [target, *arguments]
    path = Path(target).absolute()
    if not is_module and (path.is_dir() or zipfile.is_zipfile(path)):
        runpy.run_path(str(path), run_name="__main__")
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path.cwd() if is_module else path.resolve().parent))
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if is_module:
        # What `python -m` calls. Unlike `run_module`, it leaves the globals to threads that go on.
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif path.suffix == ".ipynb":
        notebook.run(path, vars(main))
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        vars(main).update(__file__=str(path), __loader__=loader, __cached__=None)
        source = Path(drafted.path_for(path)).read_bytes()
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(main))


def show_error(error: BaseException) -> None:
    """Print what Python would for an error that ends a script, without our own frames."""
    if isinstance(error, SystemExit):
        has_message = error.code is not None and not isinstance(error.code, int)
        text = f"{error.code}\n" * has_message
    else:
        shown = traceback.TracebackException.from_exception(error)
        _drop_our_frames(shown)
        text = "".join(shown.format())
    flush_files()
    # The script may have replaced or closed sys.stderr.
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stream:
        stream.write(text)


def _drop_our_frames(shown: traceback.TracebackException) -> None:
    shown.stack[:] = [x for x in shown.stack if not _is_ours(x)]
    for other in filter(None, [shown.__cause__, shown.__context__, *(shown.exceptions or ())]):
        _drop_our_frames(other)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    is_wrapper = frame.filename.endswith("eval_frame.py") and frame.name == "_fn"
    is_wrapper |= frame.filename.endswith(f"torch{os.sep}_ops.py") and frame.name == "__call__"
    return is_wrapper or frame.filename.startswith(_OUR_FILES)


def flush_files() -> None:
    """Write out what open files have buffered, so that logs end with their last line."""
    for value in gc.get_objects():
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                value.flush()
