"""The keys `task.network`, `task.extra_losses` and `task.augment`."""

import math
from typing import Any

from pydantic import ValidationInfo, field_validator

from amp_zoo.settings.schema import Settings

# A `_target_` with its arguments, for Hydra's `instantiate`.
Section = dict[str, Any]

LOSS_WEIGHT = "loss_weight"  # in an extra term's section. It is not passed to the term.


class OwnPartsConfig(Settings):
    """The base of a task's config. Null leaves the task as it is built in."""

    network: Section | None = None
    extra_losses: dict[str, Section | None] | None = None
    augment: Section | None = None

    @field_validator("network", "augment", mode="before")
    @classmethod
    def _names_a_target(cls, section: Any, info: ValidationInfo) -> Any:
        _require_target(section, f"task.{info.field_name}")
        return section

    @field_validator("extra_losses", mode="before")
    @classmethod
    def _names_each_term(cls, terms: Any) -> Any:
        if terms is not None and (not isinstance(terms, dict) or "_target_" in terms):
            raise ValueError(
                "Each of task.extra_losses has a name: +task.extra_losses.NAME._target_=mine.Loss"
            )
        for name, section in (terms or {}).items():
            key = f"task.extra_losses.{name}"
            _require_target(section, key)
            weight = (section or {}).get(LOSS_WEIGHT, 1)
            if type(weight) not in (int, float) or not math.isfinite(weight):
                raise ValueError(f"{key}.{LOSS_WEIGHT}={weight}: it should be a number.")
        return terms


def _require_target(section: Any, key: str) -> None:
    target = section.get("_target_") if isinstance(section, dict) else None
    if section is not None and not (target and isinstance(target, str)):
        example = section if isinstance(section, str) else "module.name"
        raise ValueError(f"{key} needs a class or function to call: +{key}._target_={example}")
