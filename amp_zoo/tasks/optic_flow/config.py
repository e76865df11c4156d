"""The task's typed config keys. `conf/task/optic_flow.yaml` explains each."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from amp_zoo.data.config import CroppedFilesConfig
from amp_zoo.settings.optimizer import OptimizerConfig, ScheduleConfig
from amp_zoo.settings.schema import AbsolutePath, Fraction, ModulePatterns, Settings, Weights
from amp_zoo.tasks.own_parts.config import OwnPartsConfig

Upsampling = Literal["bilinear", "learned"]


class PwcLiteConfig(Settings):
    pyramid: tuple[PositiveInt, ...] = Field(default=(16, 32, 32, 48), min_length=2)
    decoder: tuple[PositiveInt, ...] = Field(default=(48, 32, 32), min_length=2)
    context: tuple[PositiveInt, ...] = (32, 32)
    radius: PositiveInt = 2
    upsampling: Upsampling = "bilinear"
    level_dropout: float = Field(default=0.0, ge=0, lt=1)
    weights: AbsolutePath | None = None
    keep_fp32: ModulePatterns = ("model.warp",)


class SharedPyramidConfig(Settings):
    levels: int | None = Field(default=None, ge=2)
    solver: Literal["global", "local"] = "local"  # that of a stored run without this key
    iterations: PositiveInt = 2
    pyramid: tuple[PositiveInt, PositiveInt] = (16, 32)
    decoder: tuple[PositiveInt, ...] = Field(default=(48, 32, 32), min_length=2)
    context: tuple[PositiveInt, ...] = (32, 32, 32)
    radius: PositiveInt = 2
    upsampling: Upsampling = "learned"
    level_dropout: float = Field(default=0.0, ge=0, lt=1)
    keep_fp32: ModulePatterns = ("model.propagation", "model.warp", "model.lucas_kanade")


class MotionNetConfig(Settings):
    frames: int = Field(ge=2)
    width: int = Field(ge=1)
    keep_fp32: ModulePatterns


class RaftSmallConfig(Settings):
    iterations: PositiveInt
    weights: Weights
    keep_fp32: ModulePatterns


class ModelConfig(Settings):
    name: Literal["auto", "shared_pyramid", "pwc_lite", "arflow", "motionnet", "raft_small"]
    shared_pyramid: SharedPyramidConfig = SharedPyramidConfig()
    pwc_lite: PwcLiteConfig
    motionnet: MotionNetConfig
    raft_small: RaftSmallConfig

    @property
    def section(self) -> str:
        """The name of the section that the chosen network reads."""
        return "pwc_lite" if self.name in ("arflow", "auto") else self.name

    @property
    def works_untrained(self) -> bool:
        """Whether the chosen network has classical steps, or starts from trained weights."""
        weights = getattr(getattr(self, self.section), "weights", None)
        return self.name == "shared_pyramid" or weights not in (None, "random")

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        """The chosen network's fp32 set."""
        return getattr(self, self.section).keep_fp32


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
    robust: bool = True


class SmoothnessConfig(CharbonnierConfig):
    scales: tuple[NonNegativeFloat, ...] | None
    order: Literal[1, 2]
    edge_sharpness: NonNegativeFloat


class OcclusionConfig(Settings):
    method: Literal["none", "forward_backward", "range_map"]
    start: Fraction
    threshold: Fraction | None = None


class LossConfig(Settings):
    scales: tuple[NonNegativeFloat, ...] | None
    charbonnier: CharbonnierConfig
    ssim: SsimConfig
    census: CensusConfig
    smoothness: SmoothnessConfig
    occlusion: OcclusionConfig
    census_from: Fraction | None = None

    @model_validator(mode="after")
    def _compares_frames(self) -> Self:
        if (self.scales is not None and not any(self.scales)) or not (
            self.charbonnier.weight or self.ssim.weight or self.census.weight
        ):
            raise ValueError(
                "task.loss compares no frames: it needs a weight above 0 in task.loss.scales, "
                "and one for charbonnier, ssim or census."
            )
        has_early_term = self.charbonnier.weight or self.ssim.weight or self.census_from == 0
        if self.census_from is not None and not (self.census.weight and has_early_term):
            raise ValueError(
                "task.loss.census_from needs a weight for census, and one for charbonnier or ssim "
                "until then. Set it to null to use all terms throughout."
            )
        return self


class SecondPassConfig(Settings):
    method: Literal["none", "transform", "crop"] = "none"
    weight: NonNegativeFloat = 0.3
    start: Fraction = 0.5
    ramp: Fraction = 0.1
    margin: PositiveInt = 16
    zoom: float = Field(default=1.5, ge=1)
    rotation: NonNegativeFloat = 0.2
    between_frames: float = Field(default=0.015, ge=0, lt=0.5)
    colour_jitter: float = Field(default=0.5, ge=0, lt=1)
    keep_fp32: ModulePatterns = ("second_pass.view", "second_pass.distance")

    def weight_at(self, fraction: float) -> float:
        """Return the term's weight when this fraction of training is done."""
        ramped = (fraction - self.start) / self.ramp if self.ramp else 1.0
        return self.weight * min(max(ramped, 0.0), 1.0)


class DataConfig(CroppedFilesConfig):
    name: Literal["samples", "video", "middlebury", "sintel", "kitti", "chairs"]
    crop: tuple[PositiveInt, PositiveInt] | None  # type: ignore[assignment]
    moving_crops: Fraction
    max_motion: PositiveFloat
    multi_view: bool = False

    @model_validator(mode="after")
    def _reads_its_root(self) -> Self:
        if self.name == "samples" and (self.root or self.val_root):
            raise ValueError("data=samples reads no data.root. For your own files add data=video.")
        if self.name == "samples" and self.crop is None:
            raise ValueError("data=samples needs a data.crop, which is the size of its scenes.")
        return self


class FlowConfig(OwnPartsConfig):
    model: ModelConfig
    loss: LossConfig
    second_pass: SecondPassConfig = SecondPassConfig()
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    keep_fp32: ModulePatterns
    data: DataConfig

    def chosen_by(self, is_typed: Callable[[str], bool]) -> Self:
        """Resolve `auto`, so that a stored run names its network.

        A typed key chooses its network whatever its value, or a sweep over it would mix two.
        """
        if self.model.name != "auto":
            return self
        if is_typed("task.model.pwc_lite") or self.model.pwc_lite != PwcLiteConfig():
            name = "pwc_lite"
        elif (
            is_typed("task.model.shared_pyramid")
            or self.data.name != "samples"
            or (is_typed("input") and not is_typed("checkpoint"))
        ):
            name = "shared_pyramid"
        else:
            name = "pwc_lite"
        return self.model_copy(update={"model": self.model.model_copy(update={"name": name})})

    def unused_sections(self) -> dict[str, str]:
        sections = [name for name in ModelConfig.model_fields if name != "name"]
        if self.network:
            return {f"task.model.{x}": "task.network replaces the network" for x in sections}
        reason = f"the network is {self.model.name}"
        return {f"task.model.{x}": reason for x in sections if x != self.model.section}
