"""Typed config sections, checked by pydantic."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from amp_zoo.errors import UserError, not_a_choice


class Settings(BaseModel):
    """A config section: immutable, and with no keys but its fields."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def chosen_by(self, is_typed: Callable[[str], bool]) -> Self:
        """Return a task's config with any choice made that depends on which keys were typed.

        `input` and `checkpoint` count as typed if they have a value, wherever it was set.
        """
        return self

    def unused_sections(self) -> dict[str, str]:
        """Map each dotted section that a task's other keys leave without effect to the reason."""
        return {}


class BadKey(UserError):
    """A key or value that its schema refuses. `key` is dotted, as it would be typed."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path, with `~` expanded. An unknown `~name` is left as it is."""
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111


def _weights_source(value: str) -> str:
    return value if value in WEIGHTS_WORDS else str(absolute(value))


def as_list(value: object) -> object:
    """Let one string stand for a list of one, and null for an empty list."""
    return [value] if isinstance(value, str) else [] if value is None else value


WEIGHTS_WORDS = ("auto", "pretrained", "random")

# Stored absolute, so that a run resumes from any working directory.
AbsolutePath = Annotated[Path, AfterValidator(absolute)]
Weights = Annotated[str, AfterValidator(_weights_source)]
ModulePatterns = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Fraction = Annotated[float, Field(ge=0, le=1)]

S = TypeVar("S", bound=Settings)


def parse(schema: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Check `values` against `schema`; an error names the key as it is typed, after `prefix`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = _key_of(problem, prefix)
        raise BadKey(_describe(problem, key), key) from None


def unknown_keys(schema: type[Settings], values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return the dotted keys and sections of `values` that `schema` does not have."""
    try:
        schema.model_validate(values)
    except ValidationError as error:
        return [_key_of(x, prefix) for x in error.errors() if x["type"] == "extra_forbidden"]
    return []


def _key_of(problem: Mapping[str, Any], prefix: str) -> str:
    """Return the key of one of pydantic's errors, as it is typed on the command line."""
    path = [str(part) for part in problem["loc"]]
    # A task's schema holds the data section, which is a top-level key on the command line.
    return ".".join([prefix, *path] if prefix and path[:1] != ["data"] else path)


def _describe(problem: Mapping[str, Any], key: str) -> str:
    """Reword one of pydantic's errors."""
    match problem["type"]:
        case "literal_error":
            choices = re.findall(r"\w+", problem["ctx"]["expected"].replace(" or ", " "))
            return not_a_choice(
                key.removesuffix(".name") if key == "data.name" else key, problem["input"], choices
            )
        case "extra_forbidden":
            return f"{key} is not a key."
        case "missing":
            return f"{key} needs a value."
        case "model_type":
            return f"{key} is a section. Set a key in it; --cfg job lists them."
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{key}={problem['input']}: {problem['msg'].replace('Input should', 'it should')}."
