"""Write to the terminal, which may be closed by now, or left in disorder by the script."""

import contextlib
import os
import sys
import termios
from collections.abc import Iterator


def say(text: str) -> None:
    write(2, f"amp_zoo.check: {text}\n")


def write(descriptor: int, text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):  # as after `| head`, or when the terminal has hung up
        os.set_blocking(descriptor, True)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(text.encode(encoding, "replace"))


def is_in_foreground() -> bool:
    """Return whether a terminal sends its Ctrl-C to this process, and so to the script too."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """Undo what a prompt or a progress bar had done to the terminal when the script was ended."""
    settings = termios.tcgetattr(0) if os.isatty(0) and is_in_foreground() else None
    try:
        yield
    finally:
        if settings and is_in_foreground():
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, settings)
        if os.isatty(1):
            write(1, "\x1b[?25h")  # show the cursor
