"""`amp_zoo.UserError`, for bad input, and helpers that word its messages."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path


class UserError(ValueError):
    """Bad input: a wrong key, value or file. Its message names which, and what to do.

    The command line prints it without a traceback. Raised by a data set's `__getitem__`, it marks
    a broken file, which `trainer.skip_broken_files` leaves out.

    Example:
        raise amp_zoo.UserError(f"{path} has no column 'label'.")
    """


def nearest(wrong: object, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest choice, or "" if none is close."""
    matches = difflib.get_close_matches(str(wrong), list(choices), n=1, cutoff=0.5)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def not_a_choice(key: str, wrong: object, choices: Sequence[str], meant: str | None = None) -> str:
    """Word the message for a value that is not among `choices`, and suggest the nearest."""
    hint = nearest(meant or wrong, choices)
    return f"{key}={wrong} is not a choice.{hint} Choices: {', '.join(choices)}."


def first_few(names: Sequence[object], count: int = 5) -> str:
    """Join the first names and count the rest."""
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(map(str, names[:count])) + rest


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or else its type's name."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def require_path(path: Path | None, key: str) -> Path:
    """Return the value of the config key `key`, which must be an existing path."""
    if path is None:
        raise UserError(f"{key} is needed here: add {key}=PATH.")
    if path.exists():
        return path
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    missing, *rest = path.absolute().relative_to(parent).parts
    names = [entry.name for entry in parent.iterdir()] if parent.is_dir() else []
    close = difflib.get_close_matches(missing, names, n=1)
    hint = f" Did you mean '{parent.joinpath(close[0], *rest)}'?" if close else ""
    raise UserError(f"{key}: {path} does not exist.{hint}")
