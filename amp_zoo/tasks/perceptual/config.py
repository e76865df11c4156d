"""The task's typed config keys. `conf/task/perceptual.yaml` explains each."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from amp_zoo.data.config import CroppedFilesConfig
from amp_zoo.settings.optimizer import OptimizerConfig, ScheduleConfig
from amp_zoo.settings.schema import Fraction, ModulePatterns, Settings, Weights
from amp_zoo.tasks.own_parts.config import OwnPartsConfig


class ModelConfig(Settings):
    architecture: Literal[
        "unet",
        "unetplusplus",
        "manet",
        "linknet",
        "fpn",
        "pspnet",
        "deeplabv3",
        "deeplabv3plus",
        "pan",
        "upernet",
        "segformer",
        "dpt",
    ]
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


class DataConfig(CroppedFilesConfig):
    name: Literal["photos", "images", "paired"]
    split_seed: int
    input_folder: str
    target_folder: str
    blur: NonNegativeFloat
    downscale: float = Field(ge=1)
    noise: NonNegativeFloat

    @property
    def degrades(self) -> bool:
        """Whether the network's input is blurred, downscaled or made noisy."""
        return bool(self.blur or self.noise or self.downscale > 1)

    @model_validator(mode="after")
    def _reads_its_root(self) -> Self:
        if self.name == "photos" and (self.root or self.val_root):
            raise ValueError("data=photos reads no data.root. For your own files add data=images.")
        return self


class PerceptualConfig(OwnPartsConfig):
    model: ModelConfig
    loss: LossConfig
    freeze_statistics_from: Fraction
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    keep_fp32: ModulePatterns
    data: DataConfig
