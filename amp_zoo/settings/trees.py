"""Read, change and compare nested config sections by dotted keys, like `trainer.steps`."""

from collections.abc import Mapping
from typing import Any

# In a stored config: what `+` and `~` did, and which keys hold a `${...}` in place of a secret.
KEY_LISTS = ("added_keys", "removed_keys", "unresolved_keys")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into {"dotted.key": value}."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def is_within(key: str, section: str) -> bool:
    """Return whether a dotted key is `section`, or lies inside it."""
    return f"{key}.".startswith(f"{section}.")


def assign(tree: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set a key in nested sections, and make those that are missing."""
    *sections, name = dotted_key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[name] = value


def remove(tree: dict[str, Any], dotted_key: str) -> dict[str, Any]:
    """Take a key or section out of nested sections. Return {key: value}, or {} if it is absent."""
    *sections, name = dotted_key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            return {}
        tree = tree[section]
    return {dotted_key: tree.pop(name)} if name in tree else {}


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map each dotted key that differs between two runs' configs to (old, new).

    A key that `old` merely predates is no change. One that the user added is: with `+`, or in a
    section that has a `_target_` or was null. So is a later `trainer.` key that is turned on.
    """
    before, after = flatten(old), flatten(new)
    users = [*after.get("added_keys", ()), *before]
    users += [key.removesuffix("._target_") for key in after if key.endswith("._target_")]
    users += [key for key, value in after.items() if is_within(key, "trainer") and value]
    added = [key for key in after if key not in before and any(is_within(key, x) for x in users)]
    return {
        key: (before.get(key), after.get(key))
        for key in [*before, *added]
        if before.get(key) != after.get(key) and key not in KEY_LISTS
        if (before.get(key), after.get(key)) != ("auto", "pretrained")  # stored runs' default
    }
