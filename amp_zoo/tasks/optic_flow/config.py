"""The task's typed config keys. `conf/task/optic_flow.yaml` explains each."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from amp_zoo.data.config import CroppedFilesConfig
from amp_zoo.engine.config import OptimizerConfig, ScheduleConfig
from amp_zoo.settings import Fraction, ModulePatterns, Settings, Weights


class PwcLiteConfig(Settings):
    pyramid: tuple[PositiveInt, ...] = Field(min_length=2)
    decoder: tuple[PositiveInt, ...] = Field(min_length=2)
    context: tuple[PositiveInt, ...]
    radius: PositiveInt
    keep_fp32: ModulePatterns


class MotionNetConfig(Settings):
    frames: int = Field(ge=2)
    width: int = Field(ge=1)
    keep_fp32: ModulePatterns


class RaftSmallConfig(Settings):
    iterations: PositiveInt
    weights: Weights
    keep_fp32: ModulePatterns


class ModelConfig(Settings):
    name: Literal["pwc_lite", "motionnet", "raft_small"]
    pwc_lite: PwcLiteConfig
    motionnet: MotionNetConfig
    raft_small: RaftSmallConfig


class CharbonnierConfig(Settings):
    weight: NonNegativeFloat
    epsilon: PositiveFloat
    alpha: PositiveFloat


class SsimConfig(Settings):
    weight: NonNegativeFloat
    radius: PositiveInt
    sigma: PositiveFloat | None


class CensusConfig(Settings):
    weight: NonNegativeFloat
    radius: PositiveInt


class SmoothnessConfig(CharbonnierConfig):
    scales: tuple[NonNegativeFloat, ...] | None
    order: Literal[1, 2]
    edge_sharpness: NonNegativeFloat


class OcclusionConfig(Settings):
    method: Literal["none", "forward_backward", "range_map"]
    start: Fraction


class LossConfig(Settings):
    scales: tuple[NonNegativeFloat, ...] | None
    charbonnier: CharbonnierConfig
    ssim: SsimConfig
    census: CensusConfig
    smoothness: SmoothnessConfig
    occlusion: OcclusionConfig

    @model_validator(mode="after")
    def _compares_frames(self) -> Self:
        if (self.scales is not None and not any(self.scales)) or not (
            self.charbonnier.weight or self.ssim.weight or self.census.weight
        ):
            raise ValueError(
                "task.loss compares no frames: it needs a weight above 0 in task.loss.scales, "
                "and one for charbonnier, ssim or census."
            )
        return self


class DataConfig(CroppedFilesConfig):
    name: Literal["samples", "video", "middlebury", "sintel", "kitti", "chairs"]
    moving_crops: Fraction
    max_motion: PositiveFloat

    @model_validator(mode="after")
    def _reads_its_root(self) -> Self:
        if self.name == "samples" and (self.root or self.val_root):
            raise ValueError("data=samples reads no data.root. For your own files add data=video.")
        return self


class FlowConfig(Settings):
    model: ModelConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    keep_fp32: ModulePatterns
    data: DataConfig
