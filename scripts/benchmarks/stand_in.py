"""Find or start the stand-in `cuda:0` of tests/standin. It runs CUDA code, but has no speed."""

import os
import runpy
import subprocess
import sys

from amp_zoo.errors import UserError
from benchmarks import ROOT

FOLDER = ROOT / "tests/standin"


def is_requested() -> bool:
    """Whether this process was started with the stand-in's folder on PYTHONPATH."""
    return "standin" in sys.modules


def is_active() -> bool:
    return is_requested() and sys.modules["standin"].library is not None


def obstacle() -> str | None:
    """Return why the stand-in cannot run here, or None."""
    if reason := runpy.run_path(str(FOLDER / "standin.py"))["obstacle"]():
        return reason
    if is_requested() and not is_active():
        return "the stand-in failed to build or load; its error is above"
    return None


def run_this_command_on_it() -> int:
    """Repeat this command in a subprocess: the stand-in must be there before torch is imported."""
    if reason := obstacle():
        raise UserError(f"Nothing can be counted here: {reason}.")
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *sys.argv], env=environment)
    return done.returncode
