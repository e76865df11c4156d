"""Keep a stored config from importing code, unless the user says `trust_code`.

A run folder or checkpoint may come from anyone, and a `_target_` in its config is a call of any
function with any arguments. Pass every stored config through `require_trust` before it is used.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from amp_zoo.errors import UserError

_CODE_KEYS = ("_target_", "_schema_")


def code_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, each value of a config that could import code.

    That is a `_target_` or `_schema_` at any depth, and any `${...}`: Hydra's `instantiate`
    resolves those, and `${oc.decode:...}` can build a `_target_` that is nowhere to be seen.
    """
    return {
        key: value
        for key, value in leaves(config)
        if any(name in key for name in _CODE_KEYS) or (isinstance(value, str) and "${" in value)
    }


def plain_config(stored: object, source: object) -> dict[str, Any]:
    """Return a copy of a stored config that holds only JSON values, and no class for the task.

    The task's own `_target_` and `_schema_` always come from its YAML file.
    """
    try:
        # Bytes would pass `code_in`, and turn into strings later.
        config = json.loads(json.dumps(stored))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The config in {source} holds more than plain values: {error}.") from None
    if not (isinstance(config, dict) and isinstance(config.get("task"), dict)):
        raise UserError(f"The config in {source} has no task.")
    for name in _CODE_KEYS:
        config["task"].pop(name, None)
    return config


def require_trust(
    stored: Mapping[str, Any],
    source: object,
    trust_code: bool,
    users_config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return a stored config that is safe to use, or refuse it and show what it would import.

    Args:
        stored: The config of a run folder or checkpoint.
        source: Where it came from, for the message.
        trust_code: Whether the user lets it name code.
        users_config: What the user's own files say. Code that they name at the same key is the
            user's choice, and needs no trust.

    Returns:
        The `plain_config`.

    Raises:
        UserError: If it names code, and `trust_code` is not True.
    """
    config, own = plain_config(stored, source), code_in(users_config or {})
    code = {key: value for key, value in code_in(config).items() if own.get(key, ...) != value}
    if code and trust_code is not True:
        # repr() keeps a value from redrawing the terminal, and so from hiding the others.
        listed = ", ".join(repr(f"{key}={value}") for key, value in code.items())
        raise UserError(
            f"The config in {source} would import and run code: {listed}. "
            "If you trust where it came from, add trust_code=true."
        )
    return config


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value with its dotted key. A list's items are keyed by their index."""
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
