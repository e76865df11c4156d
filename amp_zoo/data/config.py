"""The typed config keys of data that is read from files and trained on in random crops."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from amp_zoo.settings.schema import AbsolutePath, Settings

_SMALLEST_SIDE = 32


class CroppedFilesConfig(Settings):
    name: str
    root: AbsolutePath | None
    val_root: AbsolutePath | None
    val_share: float = Field(ge=0, lt=1)
    val_samples: PositiveInt | None
    max_side: PositiveInt | None
    crop: tuple[PositiveInt, PositiveInt]
    zoom: tuple[PositiveFloat, PositiveFloat]
    colour_jitter: float = Field(ge=0, lt=1)
    cache_megabytes: NonNegativeInt
    white_level: PositiveFloat | None = None

    @field_validator("crop")
    @classmethod
    def _is_large_enough(cls, crop: tuple[int, int]) -> tuple[int, int]:
        if crop and min(crop) < _SMALLEST_SIDE:
            raise ValueError(
                f"data.crop={list(crop)}: each side needs {_SMALLEST_SIDE} px or more."
            )
        return crop
