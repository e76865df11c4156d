"""Find the values that `${oc.env:NAME}` put into a config, so that a run does not store them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel

from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.trust import leaves
from amp_zoo.settings.trees import is_within

_NAMES = ("task.name", "experiment", "device")


def secret_references(
    unresolved: Mapping[str, Any], config: RunConfig, task_config: object
) -> dict[str, Any]:
    """Return, by dotted key, each `${...}` that leads to text from the environment.

    Numbers, choices and paths are left out. They are no secrets, and a run needs them to resume
    exactly, and to open where the variable is not set.
    """
    references = {key: x for key, x in unresolved.items() if "${" in str(x)}
    if not any("oc.env" in str(reference) for reference in references.values()):
        return {}
    public = {*_NAMES, *_choices_and_paths(config), *_choices_and_paths(task_config, "task.")}
    texts = {
        key: value
        for key, value in leaves(config.to_dict())
        if isinstance(value, str) and key not in public and not _is_path(value)
    }
    texts_of = {key: [x for name, x in texts.items() if is_within(name, key)] for key in references}
    # Any other reference to such a key holds the whole of its text.
    secrets = [x for key in references if "oc.env" in str(references[key]) for x in texts_of[key]]
    return {
        key: reference
        for key, reference in references.items()
        if any(secret and secret in text for secret in secrets for text in texts_of[key])
    }


def _choices_and_paths(section: object, prefix: str = "") -> Iterator[str]:
    for name, field in type(section).model_fields.items() if isinstance(section, BaseModel) else ():
        key, value = f"{prefix}{name}".replace("task.data.", "data."), getattr(section, name)
        if get_origin(field.annotation) is Literal or isinstance(value, Path):
            yield key
        yield from _choices_and_paths(value, f"{key}.")


def _is_path(text: str) -> bool:
    return os.path.isabs(text) and os.path.exists(text)  # noqa: PTH110, PTH117 (they never raise)
