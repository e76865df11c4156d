"""Typed config sections, checked by pydantic. Without torch, so a wrong key shows at once."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from amp_zoo.errors import UserError, not_a_choice


class Settings(BaseModel):
    """A config section: immutable, and with no keys but its fields."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path, with `~` expanded. An unknown `~name` is left as it is."""
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111


def _weights_source(value: str) -> str:
    return value if value in WEIGHTS_WORDS else str(absolute(value))


def as_list(value: object) -> object:
    """Let one string stand for a list of one."""
    return [value] if isinstance(value, str) else value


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
        raise UserError(_describe(error.errors()[0], prefix)) from None


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    """Reword one of pydantic's errors, with the key as it is typed on the command line."""
    path = [str(part) for part in problem["loc"]]
    # A task's schema holds the data section, which is a top-level key on the command line.
    key = ".".join([prefix, *path] if prefix and path[:1] != ["data"] else path)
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
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{key}={problem['input']}: {problem['msg'].replace('Input should', 'it should')}."


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into {"dotted.key": value}."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map each dotted key that differs to (old, new). A key that `old` predates is no change."""
    before, after = flatten(old), flatten(new)
    return {key: (was, after.get(key)) for key, was in before.items() if was != after.get(key)}
