"""Send a request to the runner, and wait for its answer."""

from __future__ import annotations

import _socket
import json
import os
from pathlib import Path
from typing import Any

SOCKET, SETTINGS = "socket", "settings.json"  # in the runner's temporary folder

settings: dict[str, Any] = {}
_exit = os._exit  # as it is before `watched` wraps it


def connect(folder: str) -> None:
    """Read the runner's settings, and let it know of this process and of its forks."""
    settings.update(json.loads(Path(folder, SETTINGS).read_text()), folder=folder)
    ask("started")
    os.register_at_fork(after_in_child=lambda: ask("started"))


def ask(request: str, **arguments: Any) -> Any:
    """Return the runner's answer. If the runner is gone, end this process.

    Raises:
        OSError: The runner could not do what was asked, as when the disk is full.
    """
    message = json.dumps([request, os.getpid(), arguments]).encode()
    # One connection for each request needs no lock in threads, forks and signal handlers.
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(None)
        connection.connect(f"{settings['folder']}/{SOCKET}")
        connection.sendall(message)
        connection.shutdown(_socket.SHUT_WR)
        reply = b"".join(iter(lambda: connection.recv(65536), b""))
    except (ConnectionError, FileNotFoundError):
        reply = b""
    finally:
        connection.close()
    if not reply:
        _exit(2)  # nobody would undo what the script does from here on
    answer, error = json.loads(reply)
    if error:
        raise OSError(*error)
    return answer
