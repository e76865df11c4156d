"""The error for what a user can put right, and help with wording it."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path


class UserError(ValueError):
    """A wrong key, value or file. The command line shows the message without a traceback."""


def nearest(wrong: object, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest choice, or "" if none is close."""
    matches = difflib.get_close_matches(str(wrong), list(choices), n=1, cutoff=0.5)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def not_a_choice(key: str, wrong: object, choices: Sequence[str], meant: str | None = None) -> str:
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
