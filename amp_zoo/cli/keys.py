"""Check typed keys against a config's, and tell a key that is new from one that is misspelt."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from hydra.core.override_parser.types import Override

from amp_zoo.cli.plugins import GROUPS
from amp_zoo.errors import UserError, nearest
from amp_zoo.settings.trees import KEY_LISTS, flatten, is_within

TASK_WIRING = ("name", "_target_", "_schema_")
_CHOSEN_BY_GROUP = ("data.name", *(f"task.{name}" for name in TASK_WIRING))
_TYPO_LIKENESS = 0.8  # by difflib: one wrong letter in five


def typed_keys(override: Override) -> list[str]:
    """Return the dotted keys that an override sets: several, if its value is a dict."""
    return list(flatten({override.key_or_group: override.value()}))


def exists(key: str, known: Mapping[str, Any]) -> bool:
    """Return whether the flat config `known` has a key, a section, or the list of an item."""
    return any(
        is_within(name, key) or (is_within(key, name) and isinstance(value, list))
        for name, value in known.items()
    )


def require_settable(override: Override) -> None:
    """Refuse to set what a group's choice decides, or what amp_zoo records of a run."""
    for key in typed_keys(override):
        section = key.partition(".")[0]
        if key in _CHOSEN_BY_GROUP:
            raise UserError(f"{key} cannot be set. Choose with {section}=NAME.")
        if section in (*KEY_LISTS, "outside_schema", "unresolved"):
            raise UserError(f"{key} is kept by amp_zoo, and cannot be set.")


def require_known(override: Override, known: Mapping[str, Any]) -> None:
    """Refuse to set or remove a key that the flat config `known` lacks."""
    if override.is_add() or override.is_force_add() or override.key_or_group in known:
        return
    others = [x for x in known if x not in _CHOSEN_BY_GROUP]
    for key in typed_keys(override):
        if not exists(key, known):
            is_slip = override.is_delete() or misspelt(key, others) or misplaced(key, others)
            cure = "" if is_slip else f" To add a new key, write +{key}="
            raise UserError(f"{key} is not a key.{suggest(key, others)}{cure}")


def suggest(key: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the key that was likeliest meant, or ""."""
    known = list(known)
    meant = misspelt(key, known) or misplaced(key, known)
    return f" Did you mean '{meant}'?" if meant else nearest(key, [*known, *GROUPS])


def misspelt(key: str, known: Iterable[str]) -> str | None:
    """Return `key` with its first unknown name corrected, if that section has one much like it."""
    paths = [name.split(".") for name in (*known, *GROUPS)]
    parts = key.split(".")
    for depth, part in enumerate(parts):
        siblings = {x[depth] for x in paths if len(x) > depth and x[:depth] == parts[:depth]}
        if part not in siblings:
            close = difflib.get_close_matches(part.lower(), sorted(siblings), 1, _TYPO_LIKENESS)
            close += [name for name in sorted(siblings) if _is_one_slip(part, name)]
            return ".".join([*parts[:depth], close[0], *parts[depth + 1 :]]) if close else None
    return None


def _is_one_slip(typed: str, name: str) -> bool:
    """Return whether one letter is wrong, or two are swapped. difflib misses it in short names."""
    if len(typed) != len(name) or len(name) < 3:
        return False
    wrong = sum(a != b for a, b in zip(typed, name, strict=True))
    return wrong == 1 or (wrong == 2 and sorted(typed) == sorted(name))


def misplaced(key: str, known: Iterable[str], by_last_name: bool = True) -> str | None:
    """Return the key that `key` names in the wrong section, as `steps` does `trainer.steps`.

    With `by_last_name`, `trainer.lr` also finds `task.optimizer.lr`.
    """
    known, last = list(known), key.rpartition(".")[2]
    same_ending = [name for name in known if f".{key}." in f".{name}."]
    same_name = [name for name in known if by_last_name and f".{name}".endswith(f".{last}")]
    return next(iter(same_ending or same_name), None)
