"""What the script's processes can ask of the runner about files."""

import sqlite3
from pathlib import Path
from typing import Any

from amp_zoo.check.runner.files.protect import Protection
from amp_zoo.check.runner.files.shell import Shell
from amp_zoo.check.runner.inside.changes import Change


def answer_about_files(protection: Protection, request: str, arguments: dict[str, Any]) -> Any:
    """Answer one of the requests of `inside/changes.py` and its users.

    Raises:
        OSError: Something could not be set aside. The script gets it in place of its write.
    """
    try:
        match request:
            case "begin":
                changes = [Change(*x) for x in arguments["changes"]]
                return protection.begin(changes, arguments["is_move"])
            case "begin_write":
                return protection.begin_write(Path(arguments["path"]), arguments["inode"])
            case "end":
                return protection.end(**arguments)
            case "database":
                return protection.database(Change(*arguments["change"]), arguments["only_reads"])
            case "paths_of_command":
                shell = Shell(Path(arguments["folder"]), arguments["variables"])
                shell.run(arguments["words"])
                protection.notes += shell.notes
                return [(str(x.path), x.how, x.is_tree) for x in dict.fromkeys(shell.targets)]
    except (OSError, sqlite3.Error) as error:
        text = f"amp_zoo.check refused a write, as it could not set the old file aside: {error}"
        protection.notes.append(f"{text}.")  # the script may catch the error
        raise OSError(getattr(error, "errno", None), text) from error
    raise ValueError(f"There is no request {request!r}.")
