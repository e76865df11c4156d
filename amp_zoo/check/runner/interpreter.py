"""Choose the Python that runs the script, and refuse one that the probe cannot work in."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from amp_zoo.errors import UserError

_OLDEST_PYTHON, _OLDEST_TORCH, _NEWEST_TORCH = (3, 11), (2, 9), (2, 14)
# It imports nothing large, and must run in any Python.
_ASK = """
import importlib.util, json, os, runpy, sys
spec = importlib.util.find_spec("torch")
path = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), "version.py")
torch = runpy.run_path(path)["__version__"] if path else None
print(json.dumps([sys.version_info[:2], torch]))
"""


def this_python() -> list[str]:
    """Return this interpreter with the options that it was given, like -u or -X faulthandler."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    is_plain = words[-2:] == ["-m", "amp_zoo.check"]
    return [sys.executable, *(words[:-2] if is_plain else ())]


def other_python(path: str) -> str:
    """Return the program for `--python`, which may also name an environment's folder."""
    if not (program := shutil.which(f"{path}/bin/python") or shutil.which(path)):
        raise UserError(f"--python: {path} is no program, and no environment with bin/python.")
    program = str(Path(program).absolute())  # not resolved, as an environment is known by its link
    try:
        answer = subprocess.run([program, "-c", _ASK], capture_output=True, cwd="/", timeout=120)
        python, torch = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, ValueError, TypeError, IndexError, subprocess.TimeoutExpired):
        raise UserError(f"--python: {path} did not answer as Python 3 does.") from None
    if tuple(python) < _OLDEST_PYTHON:
        version = ".".join(map(str, python))
        raise UserError(f"--python: {path} is Python {version}, and the check needs 3.11 or later.")
    if torch is None:
        raise UserError(f"--python: {path} has no torch.")
    release = tuple(int(x) if x.isdigit() else 0 for x in torch.split(".")[:2])
    if not _OLDEST_TORCH <= release <= _NEWEST_TORCH:
        known = " to ".join(".".join(map(str, x)) for x in (_OLDEST_TORCH, _NEWEST_TORCH))
        raise UserError(f"--python: {path} has torch {torch}, and the check knows {known}.")
    return program
