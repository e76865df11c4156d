"""Call a function in a process of its own, so that a crash or a hang costs only its result."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

Result = dict[str, Any]


def isolated(function: Callable[[], Result], seconds: float, start_method: str = "spawn") -> Result:
    """Return the function's result, or {"error": why}. No process that it started outlives it."""
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(function, sender))
    process.start()
    try:
        # Not until the pipe closes: after a crash, the DataLoader's workers still hold it open.
        for _ in range(round(10 * seconds)):
            is_alive = process.is_alive()
            if receiver.poll(0.1):
                result = receiver.recv()
                process.join(10)  # it may still be cleaning up
                return result
            if not is_alive:
                return {"error": f"Its process died with exit code {process.exitcode}."}
        return {"error": f"It was stopped at its limit of {seconds:g} seconds."}
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group has ended
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have made its group yet
        process.join()


def _answer(function: Callable[[], Result], sender: Connection) -> None:
    os.setsid()  # a process group of its own, which its workers join
    multiprocessing.set_start_method(None, force=True)  # workers start as in any other program
    try:
        result = function()
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    sender.send(result)
