"""The command and the address that open TensorBoard on a folder."""

import urllib.parse
from pathlib import Path

from amp_zoo.runs.terminal import python_command, short_path

# Named in the command, or TensorBoard would move to another port while an older one answers here.
_PORT = 6006


def tensorboard_command(folder: Path) -> str:
    return f"{python_command()} -m tensorboard.main --logdir {short_path(folder)} --port {_PORT}"


def tensorboard_url(colouring: str = "") -> str:
    """Return the address of the curves, with runs coloured by the groups of a regex, if given.

    They are not smoothed. By default a curve of a few evaluations is drawn far from its values.
    """
    query = {"smoothing": "0"} | ({"runColorGroup": f"regex:{colouring}"} if colouring else {})
    encoded = urllib.parse.urlencode(query, quote_via=urllib.parse.quote, errors="replace")
    return f"http://localhost:{_PORT}/?{encoded}#timeseries"
