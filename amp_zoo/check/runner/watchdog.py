"""A process that cleans up if the runner is killed: it ends the script and puts the files back."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from amp_zoo.check.runner.files import checks
from amp_zoo.check.runner.output import say
from amp_zoo.check.runner.processes import Family

_START = "import sys; sys.path[:] = sys.argv[4:]; from {} import main; main(*sys.argv[1:4])"


class Watchdog:
    """The runner's end. The watchdog takes the end of its input for the runner's death."""

    def __init__(self, scratch: Path, alive_file: Path | None) -> None:
        path = [*sys.path, str(Path(__file__).parents[3])]  # amp_zoo may not be installed
        arguments = [str(os.getpid()), str(scratch), str(alive_file or ""), *path]
        command = [sys.executable, "-c", _START.format(__name__), *arguments]
        # In a session of its own, it outlives a kill of the runner's whole process group.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
        self.process_id = self._process.pid

    def tell(self, kind: str, value: int | str) -> None:
        """Pass on a "process" of the script's, or the name of its "memory" or "semaphore"."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the next check does its work then
            os.write(self._process.stdin.fileno(), f"{json.dumps([kind, value])}\n".encode())

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def main(runner: str, scratch: str, alive_file: str) -> None:
    family = Family()
    for kind, value in map(json.loads, sys.stdin):
        family.add(value) if kind == "process" else family.add_shared(kind, value)
    family.end()
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):  # with --write, or if the files are back
        os.utime(alive_file)  # the script's processes could write until now
    while os.getppid() == int(runner):  # a dying process may hold its lock longer than its pipes
        time.sleep(0.01)
    failures = checks.finish_killed_checks()
    say(" ".join(["The check was killed, so its script has been ended.", *failures]))
