"""Follow the programs that a script starts: pass our hooks on, and protect the paths they name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amp_zoo.check.runner.inside import changes, link
from amp_zoo.check.runner.inside.hooks import argument, wrap

_SETS_PYTHONPATH = re.compile(r"(?<![\w$])PYTHONPATH=")


def install() -> None:
    wrap("os:putenv", _putenv)
    wrap("os:unsetenv", _unsetenv)
    wrap("os:system", _system)
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        wrap(f"os:{name}", _exec)
    wrap("subprocess:Popen.__init__", _popen)
    wrap("subprocess:Popen.wait", _wait)
    wrap("subprocess:Popen.poll", _wait)


def with_hooks(python_path: str | None, folder: str) -> str:
    """Return a PYTHONPATH that begins with the folder of our sitecustomize.py."""
    others = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([folder, *(x for x in others if x != folder)])


def _putenv(stock: Any, name: Any, value: Any) -> None:
    if os.fsdecode(name) == "PYTHONPATH":
        value = with_hooks(os.fsdecode(value), link.settings["folder"])
    stock(name, value)


def _unsetenv(stock: Any, name: Any) -> None:
    os.putenv(name, "") if os.fsdecode(name) == "PYTHONPATH" else stock(name)


def _hooked_environment(environment: Mapping[Any, Any]) -> dict[str, str]:
    values = {os.fsdecode(name): os.fsdecode(x) for name, x in environment.items()}
    return {**values, "PYTHONPATH": with_hooks(values.get("PYTHONPATH"), link.settings["folder"])}


def _hooked_line(line: Any) -> str:
    return _SETS_PYTHONPATH.sub(lambda x: f"{x[0]}{link.settings['folder']}:", os.fsdecode(line))


def _begin(words: list[Any], folder: Any = None, environment: Any = None) -> str | None:
    """Have the paths set aside that a command may change, and return the ticket."""
    if not link.settings["protects_files"]:
        return None
    named = link.ask(
        "paths_of_command",
        words=[os.fsdecode(x) for x in words],
        folder=str(Path(os.fsdecode(folder or ".")).absolute()),
        variables=dict(os.environ if environment is None else environment),
    )
    return changes.begin(*(changes.change_of(*x) for x in named))


def _system(stock: Any, command: Any) -> int:
    ticket = _begin(["sh", "-c", command])
    try:
        return stock(_hooked_line(command))
    finally:
        if not _has_background_job(command):
            changes.end(ticket)


def _exec(stock: Any, path: Any, argv: Any, *args: Any, **kwargs: Any) -> Any:
    if args and args[0] is not None:
        args = (_hooked_environment(args[0]), *args[1:])
    if sys._getframe(3).f_globals.get("__name__") != "subprocess":  # `_popen` has seen to that
        _begin([path, *argv[1:]], environment=args[0] if args else None)
    return stock(path, argv, *args, **kwargs)


def _popen(stock: Any, self: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
    is_one_word = isinstance(args, (str, bytes, os.PathLike))
    words = [args] if is_one_word else list(args)
    is_shell = argument(rest, kwargs, 7, "shell")
    if kwargs.get("env") is not None:
        kwargs["env"] = _hooked_environment(kwargs["env"])
    command = ["sh", "-c", *words] if is_shell else words
    tickets = [_begin(command, argument(rest, kwargs, 8, "cwd"), kwargs.get("env"))]
    if link.settings["protects_files"]:
        # It can write to its output long after the script has closed that.
        streams = [kwargs.get(x) for x in ("stdout", "stderr")]
        tickets += [_begin_writing_to(x) for x in streams if x is not None]
    if command and Path(os.fsdecode(command[0])).name in ("sh", "bash", "zsh", "env"):
        words = [_hooked_line(x) for x in words]
    try:
        stock(self, words[0] if is_one_word else words, *rest, **kwargs)
    except Exception:
        for ticket in tickets:
            changes.end(ticket)
        raise
    link.ask("started", child=self.pid)
    if not any(map(_has_background_job, command)):
        self._amp_zoo_tickets = tickets


def _begin_writing_to(stream: Any) -> str | None:
    descriptor = stream if isinstance(stream, int) else stream.fileno()
    if descriptor < 0:  # like subprocess.PIPE
        return None
    inode = os.fstat(descriptor).st_ino
    try:
        path = str(changes.path_of(descriptor))
    except OSError:  # a pipe, on macOS
        return None
    return link.ask("begin_write", path=path, inode=inode)


def _wait(stock: Any, self: Any, *args: Any, **kwargs: Any) -> int | None:
    code = stock(self, *args, **kwargs)
    if code is not None:
        for ticket in vars(self).pop("_amp_zoo_tickets", ()):
            changes.end(ticket)
    return code


def _has_background_job(command: Any) -> bool:
    """Return whether a shell may leave a job behind, whose change then lasts until the end."""
    return bool(re.search(r"(?<![&>|])&(?![&>])", os.fsdecode(command)))
