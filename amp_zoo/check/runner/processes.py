"""Start the script, and end all that it started, with their shared memory.

Only Linux lets us adopt orphans. On macOS, a daemon that detaches between two searches can escape.
"""

import _multiprocessing
import _posixshmem
import contextlib
import ctypes
import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from amp_zoo.check.runner.inside import commands, link, startup

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # of Linux's prctl
_SECONDS_TO_DIE = 10
_SITECUSTOMIZE = """\
import sys
if sys.version_info >= (3, 9):
    with open({startup!r}) as file:
        startup = {{"__name__": "amp_zoo_startup", "__file__": file.name}}
        exec(compile(file.read(), file.name, "exec"), startup)
    startup["stand_in_for_sitecustomize"]({folder!r})
else:
    sys.stderr.write("amp_zoo.check: files are not protected from a Python before 3.9.\\n")
"""


def start_script(
    python: list[str], folder: Path, settings: dict[str, Any], is_quiet: bool
) -> subprocess.Popen:
    """Start the script with the runner's own streams and terminal.

    Args:
        python: The interpreter and its options. It needs torch and NumPy, and nothing of ours.
        folder: The runner's temporary folder, where it listens.
        settings: For `inside/`, in all of the script's Python processes.
        is_quiet: Whether to drop what it prints.
    """
    (folder / link.SETTINGS).write_text(json.dumps(settings))
    hook = _SITECUSTOMIZE.format(startup=startup.__file__, folder=str(folder))
    (folder / "sitecustomize.py").write_text(hook)
    python_path = commands.with_hooks(os.environ.get("PYTHONPATH"), str(folder))
    die_with_the_runner = None
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become our children, not init's
        die_with_the_runner = functools.partial(prctl, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    return subprocess.Popen(
        [*python, startup.__file__, str(folder)],
        env=os.environ | {"PYTHONPATH": python_path},
        stdout=subprocess.DEVNULL if is_quiet else None,
        stderr=subprocess.DEVNULL if is_quiet else None,
        close_fds=False,  # as for `--config <(...)`
        preexec_fn=die_with_the_runner,
    )


class Family:
    """The processes that descend from the script, and the shared memory that they have made.

    A process is remembered with its time of birth, so that a reused id is never taken for it.
    """

    def __init__(self) -> None:
        self._members: dict[int, psutil.Process] = {}
        self._shared: set[tuple[str, str]] = set()
        self._start = time.time()

    def add(self, process_id: int) -> bool:
        """Remember a process, and return whether it is new."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(process_id)
            if self._members.get(process_id) != process:
                self._members[process_id] = process
                return True
        return False

    def add_shared(self, kind: str, name: str) -> None:
        self._shared.add((kind, name))

    def end(self, find_more: Callable[[], object] = lambda: None) -> list[int]:
        """Kill all members and their descendants. Return the ids of any that will not die."""
        # All stand still first, so that none starts another, or acts on another's death.
        stopped: set[psutil.Process] = set()
        while True:
            find_more()
            if not (running := set(self._living()) - stopped):
                break
            for process in running:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            for process in running:
                with contextlib.suppress(psutil.Error):
                    for child in process.children(recursive=True):
                        self.add(child.pid)
            stopped |= running
        for process in stopped:
            with contextlib.suppress(psutil.Error):
                # Only this helper knows the names of torch's shared memory on macOS. It frees
                # that, and exits, once its clients are gone.
                process.resume() if process.name() == "torch_shm_manager" else process.kill()
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while self._living() and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in self._living():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._free_shared_memory()
        return [x.pid for x in self._living()]

    def _living(self) -> list[psutil.Process]:
        return [x for x in self._members.values() if _is_alive(x)]

    def _free_shared_memory(self) -> None:
        for kind, name in self._shared:
            with contextlib.suppress(FileNotFoundError):  # the script has freed it
                _UNLINK[kind](name)
        for path in Path("/dev/shm").glob("torch_*_*"):  # torch_<process id>_<random>
            owner = path.name.split("_")[1]
            with contextlib.suppress(OSError):
                is_ours = owner.isdigit() and int(owner) in self._members
                if is_ours and path.stat().st_ctime >= self._start - 1:
                    path.unlink()


_UNLINK = {"memory": _posixshmem.shm_unlink, "semaphore": _multiprocessing.sem_unlink}


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended is a zombie while its other threads still run.
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_dead
    except psutil.Error:
        return False
