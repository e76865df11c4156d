"""Start `python -m amp_zoo.check` as a user would, and look at what it leaves."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# A script meets the test by these. They print and read, and so touch no file.
MEETING = """\
import os, sys
def meet():
    print("waiting", flush=True)
    sys.stdin.readline()
"""


def beside(name):
    """Return a path of this test's own that is outside the working folder."""
    return Path.cwd().with_name(f"{Path.cwd().name}-{name}")


def environment(**more):
    return os.environ | {"XDG_STATE_HOME": str(beside("state")), "OMP_NUM_THREADS": "1"} | more


def snapshot(folder="."):
    """Return all that can be seen of each path below a folder, but for the time of last reading."""
    seen = {}
    for path in Path(folder).rglob("*"):
        if "__pycache__" not in path.parts:
            status = path.lstat()
            is_file = path.is_file() and not path.is_symlink()
            content = hashlib.sha256(path.read_bytes()).hexdigest() if is_file else None
            link = path.readlink() if path.is_symlink() else None
            inode = None if path.is_dir() else (status.st_ino, status.st_nlink)
            seen[str(path)] = status.st_mode, status.st_mtime_ns, inode, content, link
    return seen


def make(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def script(code, name="train.py", prelude=MEETING):
    make({name: prelude + textwrap.dedent(code)})
    return name


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def heed_signals():
    """Under nohup or in the background, the tests' children would ignore these."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Check:
    """A running check. Its standard error goes to a file, which no orphan can hold open."""

    def __init__(self, *arguments, python=("-m", "amp_zoo.check"), **variables):
        name = f"{time.monotonic_ns()}"
        self._json, self._errors = beside(f"{name}.json"), beside(f"{name}.txt")
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, *python, "--json", self._json, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=environment(**variables),
                start_new_session=True,
                preexec_fn=heed_signals,
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def wait_for_meeting(self):
        """Return the lines that the script prints until it calls `meet`."""
        lines = []
        while (line := self.process.stdout.readline()) != "waiting\n":
            assert line, self.errors
            lines.append(line.strip())
        return lines

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self):
        """Wait until nothing holds the output open, and return the report."""
        self.output = self.process.communicate(timeout=300)[0]
        assert self._json.exists(), self.errors
        return json.loads(self._json.read_text())
