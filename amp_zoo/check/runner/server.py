"""The socket on which the runner answers the script's processes. `inside/link.py` is its client."""

import contextlib
import json
import selectors
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Gets a request's name, the id of its process and its arguments. The script gets any OSError.
Answer = Callable[[str, int, dict[str, Any]], Any]


class Server:
    """Answers one request at a time, and never waits for a process that stalls as it sends one."""

    def __init__(self, path: Path) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def serve(self, answer: Answer, timeout: float) -> None:
        """Answer what has arrived, or wait up to `timeout` seconds for something to."""
        for key, _ in self._selector.select(timeout):
            connection: Any = key.fileobj
            if connection is self._listener:
                self._selector.register(connection.accept()[0], selectors.EVENT_READ, bytearray())
            elif part := connection.recv(65536):
                key.data.extend(part)
            else:
                self._selector.unregister(connection)
                with connection:
                    _reply(connection, key.data, answer)

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()


def _reply(connection: socket.socket, message: bytes, answer: Answer) -> None:
    try:
        request = json.loads(message)
    except ValueError:  # its process was killed in the middle
        return
    try:
        reply = [answer(*request), None]
    except OSError as error:
        reply = [None, error.args]
    with contextlib.suppress(ConnectionError):
        connection.sendall(json.dumps(reply).encode())
