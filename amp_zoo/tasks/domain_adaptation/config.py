"""The task's typed keys. `conf/task/domain_adaptation.yaml` explains each."""

from typing import Annotated, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from amp_zoo.settings.optimizer import OptimizerConfig, ScheduleConfig
from amp_zoo.settings.schema import (
    AbsolutePath,
    Fraction,
    ModulePatterns,
    Settings,
    Weights,
    as_list,
)
from amp_zoo.tasks.own_parts.config import OwnPartsConfig

StageName = Literal[
    "warmup", "batch_norm", "soft_labels", "prototypes", "stage1", "distil1", "distil2"
]
Statistics = Literal["frozen", "source", "target", "all"]


class ModelConfig(Settings):
    name: Literal[
        "resnet18", "resnet101", "deeplabv2", "dinov2_small", "dinov2_base", "dinov2_large", "smp"
    ]
    weights: Weights
    weights_tag: str
    restart_weights: Weights | None
    discriminator_width: PositiveInt
    discriminator: Literal["light", "reference"] = "light"
    architecture: str | None = None
    encoder: str | None = None

    @model_validator(mode="after")
    def _smp_keys_go_together(self) -> Self:
        if len({self.name == "smp", bool(self.architecture), bool(self.encoder)}) > 1:
            raise ValueError(
                "An smp network takes three keys, like task.model.name=smp "
                "task.model.architecture=fpn task.model.encoder=resnet18."
            )
        return self


class TrainedStageConfig(Settings):
    share: PositiveFloat
    lr_factor: PositiveFloat
    head_lr_factor: PositiveFloat
    statistics: Statistics
    source_weight: NonNegativeFloat


class WarmupConfig(TrainedStageConfig):
    adversarial_weight: NonNegativeFloat
    adversarial_start: Fraction
    discriminator_lr: PositiveFloat
    train_scale_and_shift: bool = True


class Stage1Config(TrainedStageConfig):
    rectify: bool
    temperature: PositiveFloat
    threshold: Fraction
    ce_weight: NonNegativeFloat
    reverse_ce_weight: NonNegativeFloat
    regulariser_weight: NonNegativeFloat
    consistency_weight: NonNegativeFloat
    strong_label_weight: NonNegativeFloat
    teacher_momentum: Fraction
    prototype_momentum: Fraction


class DistilConfig(TrainedStageConfig):
    threshold: Fraction
    ce_weight: NonNegativeFloat
    kl_weight: NonNegativeFloat


class DataConfig(Settings):
    name: Literal["streets", "label_folders", "gta5_cityscapes"]
    root: AbsolutePath | None
    source: str
    target: str
    validation: str
    class_names: tuple[str, ...] = Field(max_length=255)
    ignore_index: int | None
    val_samples: PositiveInt | None
    size: tuple[PositiveInt, PositiveInt]
    crop: tuple[PositiveInt, PositiveInt]
    zoom: tuple[PositiveFloat, PositiveFloat]
    match_tones: Fraction
    white_level: PositiveFloat | None = None
    ignore_exif: bool | None = None
    label_values: Literal["indices", "greys"] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.name == "streets" and self.root:
            raise ValueError(
                "data=streets reads no data.root. For your files add data=label_folders."
            )
        if self.name != "label_folders" and self.class_names:
            raise ValueError(f"data={self.name} has classes of its own: drop data.class_names.")
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError("data.class_names holds a name twice.")
        if min(*self.crop, *self.size) < 48:
            raise ValueError("data.crop and data.size: each side should be at least 48.")
        return self


class AdaptationConfig(OwnPartsConfig):
    stages: Annotated[tuple[StageName, ...], BeforeValidator(as_list)] = Field(min_length=1)
    model: ModelConfig
    class_balance: Fraction
    balance_pseudo_labels: bool = True
    warmup: WarmupConfig
    stage1: Stage1Config
    distil: DistilConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    keep_fp32: ModulePatterns
    data: DataConfig

    @model_validator(mode="after")
    def _stages_are_in_order(self) -> Self:
        if list(self.stages) != [name for name in get_args(StageName) if name in self.stages]:
            raise ValueError(f"task.stages must keep this order: {', '.join(get_args(StageName))}.")
        return self

    def trained_stage(self, name: str) -> TrainedStageConfig | None:
        """Return the settings of a stage, or None if it takes no steps."""
        sections = {"warmup": self.warmup, "stage1": self.stage1}
        return self.distil if name.startswith("distil") else sections.get(name)
