"""Give a stored config the later keys whose default would change what its weights compute."""

from typing import Any

from amp_zoo.settings.trees import assign, flatten

# By dotted key: the value that a run had before the key existed.
_BEFORE = {"task.model.shared_pyramid.solver": "local"}


def migrated(config: Any) -> Any:
    """Fill in each such key that a config lacks, if it uses that section. Return the config."""
    if isinstance(config, dict):
        stored = flatten(config)
        for key, value in _BEFORE.items():
            section = key.split(".")[-2]
            if key not in stored and stored.get("task.model.name") == section:
                assign(config, key, value)
    return config
