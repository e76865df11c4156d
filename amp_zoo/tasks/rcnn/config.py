"""The two tasks' typed keys. `conf/task/common/rcnn.yaml` explains each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from amp_zoo.settings.optimizer import OptimizerConfig, ScheduleConfig
from amp_zoo.settings.schema import (
    WEIGHTS_WORDS,
    AbsolutePath,
    Fraction,
    ModulePatterns,
    Settings,
    Weights,
)
from amp_zoo.settings.trees import assign
from amp_zoo.tasks.own_parts.config import OwnPartsConfig

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101")  # any other backbone is timm's
MaskPasting = Literal["torchvision"] | None  # None is exact
# The keys that make the model torchvision's ResNet-50 FPN, with its weights and classes from COCO.
_COCO_MODEL = {
    "task.model.coco_classes": True,
    "task.model.weights": "pretrained",
    "task.model.backbone": "resnet50",
    "task.model.fpn_channels": 256,
    "task.model.box_width": 1024,
    "task.model.anchor_sizes": [32, 64, 128, 256, 512],
    "task.model.anchor_ratios": [0.5, 1.0, 2.0],
    "task.model.test_proposals.before_nms": 1000,
    "task.model.test_proposals.after_nms": 1000,
    "task.model.detections": 100,
    "data.test_short_side": 800,
    "data.max_side": 1333,
}


class ProposalCounts(Settings):
    before_nms: PositiveInt
    after_nms: PositiveInt


class FittedProposalCounts(Settings):
    before_nms: PositiveInt | None
    after_nms: PositiveInt | None


class ModelConfig(Settings):
    backbone: str
    backbone_weights: Weights
    backbone_tag: str
    weights: Weights
    trainable_stages: int = Field(ge=0, le=5)
    fpn_channels: PositiveInt
    anchor_sizes: tuple[PositiveInt, ...] | None = Field(min_length=5, max_length=5)
    anchor_ratios: tuple[PositiveFloat, ...] = Field(min_length=1)
    train_proposals: ProposalCounts
    test_proposals: FittedProposalCounts
    regions_per_image: int = Field(ge=4)
    box_width: PositiveInt
    head_widths: tuple[PositiveInt, ...] = Field(min_length=1)
    detections: PositiveInt | None
    min_score: Fraction
    coco_classes: bool = False


class PoseAugmentConfig(Settings):
    rotation: float = Field(ge=0, le=180)
    zoom: tuple[PositiveFloat, PositiveFloat]
    blur: float = Field(ge=0, le=50)
    brightness: Fraction


class DataConfig(Settings):
    name: str
    root: AbsolutePath | None
    annotations: AbsolutePath | None
    val_root: AbsolutePath | None
    val_annotations: AbsolutePath | None
    val_share: float = Field(ge=0, lt=1)
    split_seed: int
    val_samples: PositiveInt | None
    short_sides: tuple[PositiveInt, ...] | None = Field(min_length=1)
    test_short_side: PositiveInt | None
    max_side: PositiveInt | None
    flip: bool | None
    group_by_aspect: bool
    skip_empty: bool
    min_keypoints: NonNegativeInt
    kpt_oks_sigmas: tuple[PositiveFloat, ...] | None
    crowds_as_objects: bool = False
    white_level: PositiveFloat | None = None
    ignore_exif: bool | None = None
    label_values: Literal["indices", "greys"] | None = None
    augment: PoseAugmentConfig | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.name != "coco" and (self.annotations or self.val_annotations):
            raise ValueError(f"data={self.name} reads no data.annotations. Add data=coco.")
        if self.name in ("shapes", "figures") and (self.root or self.val_root):
            raise ValueError(f"data={self.name} reads no data.root. For your files add data=coco.")
        if self.augment and self.name != "deeplabcut":
            raise ValueError("data.augment is for data=deeplabcut. Use task.augment.")
        if self.name == "coco" and self.val_root and not self.val_annotations:
            raise ValueError("data.val_root needs data.val_annotations.")
        return self


class RcnnConfig(OwnPartsConfig):
    model: ModelConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    overlay_score: Fraction
    max_tracks: NonNegativeInt | None = None
    mask_pasting: MaskPasting = None
    keep_fp32: ModulePatterns
    data: DataConfig

    coco_head_widths: ClassVar[list[int]]

    def chosen_by(self, is_typed: Callable[[str], bool]) -> Self:
        """To predict without a checkpoint, become COCO's model in all keys that are not typed."""
        if not is_typed("input") or is_typed("checkpoint") or self.network:
            return self
        values: dict[str, Any] = self.model_dump(mode="json")
        for key, value in (_COCO_MODEL | {"task.model.head_widths": self.coco_head_widths}).items():
            is_a_file = key == "task.model.weights" and self.model.weights not in WEIGHTS_WORDS
            if not (is_typed(key) or is_a_file):
                assign(values, key.removeprefix("task."), value)
        return self.model_validate(values)


class MaskDataConfig(DataConfig):
    name: Literal["shapes", "coco", "penn_fudan"]


class MaskRcnnConfig(RcnnConfig):
    data: MaskDataConfig

    coco_head_widths = [256] * 4


class KeypointDataConfig(DataConfig):
    name: Literal["figures", "coco", "deeplabcut"]

    @field_validator("root", "val_root")
    @classmethod
    def _project_folder(cls, path: Path | None) -> Path | None:
        """Take a project's config.yaml for its folder, as DeepLabCut's own functions do."""
        return path.parent if path and path.name == "config.yaml" else path


class KeypointRcnnConfig(RcnnConfig):
    data: KeypointDataConfig

    coco_head_widths = [512] * 8
