"""The task's typed keys. `conf/task/perceptual.yaml` explains each."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from amp_zoo.engine.config import OptimizerConfig, ScheduleConfig
from amp_zoo.settings import AbsolutePath, ModulePatterns, Settings, Share, Weights


class ModelConfig(Settings):
    architecture: Literal["unet", "unetplusplus", "manet", "linknet", "fpn", "deeplabv3plus"]
    encoder: str
    decoder: tuple[PositiveInt, ...] = Field(min_length=3, max_length=5)
    weights: Weights


class LossConfig(Settings):
    network: Literal["vgg16", "vgg19", "resnet18", "resnet34", "resnet50"]
    weights: Weights
    layers: tuple[str, ...] | None = Field(min_length=1)
    resize: int | None = Field(ge=32)
    distance: Literal["l1", "smooth_l1"]
    feature_weight: NonNegativeFloat
    style_weight: NonNegativeFloat
    pixel_weight: NonNegativeFloat

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not (self.feature_weight or self.style_weight or self.pixel_weight):
            raise ValueError(
                "task.loss needs a feature_weight, style_weight or pixel_weight above 0."
            )
        return self


class DataConfig(Settings):
    name: Literal["photos", "images", "paired"]
    root: AbsolutePath | None
    val_root: AbsolutePath | None
    val_share: float = Field(ge=0, lt=1)
    split_seed: int
    val_samples: PositiveInt | None
    input_folder: str
    target_folder: str
    max_side: PositiveInt | None
    crop: tuple[PositiveInt, PositiveInt]
    zoom: tuple[PositiveFloat, PositiveFloat]
    colour_jitter: float = Field(ge=0, lt=1)
    blur: NonNegativeFloat
    downscale: float = Field(ge=1)
    noise: NonNegativeFloat
    cache_megabytes: NonNegativeInt

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.name == "photos" and (self.root or self.val_root):
            raise ValueError("data=photos reads no data.root. For your own files add data=images.")
        if min(self.crop) < 32:
            raise ValueError(f"data.crop={list(self.crop)}: each side should be at least 32.")
        return self


class PerceptualConfig(Settings):
    model: ModelConfig
    loss: LossConfig
    freeze_statistics_from: Share
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    keep_fp32: ModulePatterns
    data: DataConfig
