"""The typed keys that every run has. `conf/config.yaml` explains each."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from amp_zoo.settings.schema import AbsolutePath, ModulePatterns, Settings
from amp_zoo.settings.trees import KEY_LISTS, assign


class PrecisionConfig(Settings):
    name: Literal["fp32", "tf32", "amp", "amp_bf16", "amp_naive", "half", "fp32_nudged"] = "amp"
    backend: Literal["auto", "native", "emulated"] = "auto"
    keep_fp32: ModulePatterns = ()
    repair: bool = False
    small_map_kernels: bool = True
    initial_scale: PositiveFloat = 65536.0
    growth_interval: PositiveInt = 2000


class TrainerConfig(Settings):
    steps: PositiveInt = 1000
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt = 8
    accumulate: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    patience: PositiveInt | None = None
    ema: float | None = Field(default=None, gt=0, lt=1)
    freeze: ModulePatterns = ()
    activation_checkpointing: ModulePatterns = ()
    workers: NonNegativeInt | None = 0
    checkpoint_every: NonNegativeInt = 100
    eval_every: NonNegativeInt | None = 250
    log_every: PositiveInt = 10
    shadow_every: NonNegativeInt = 0
    deterministic: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    skip_broken_files: bool = False


class LoggerConfig(Settings):
    name: Literal["tensorboard", "wandb", "mlflow"] = "tensorboard"
    project: str = Field(default="amp_zoo", min_length=1)


class ExportConfig(Settings):
    format: Literal["state_dict", "onnx", "pt2"] = "state_dict"
    size: tuple[PositiveInt, PositiveInt] | None = None
    precision: Literal["fp32", "amp"] = "fp32"


class PredictConfig(Settings):
    per_frame: bool | None = None
    frame_rate: float | None = Field(default=None, ge=1e-3, le=1e4)


class RunConfig(Settings):
    """The whole config of a run. It is stored in the run folder and in each checkpoint."""

    mode: Literal["train", "evaluate", "predict", "diagnose", "export"] = "train"
    experiment: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"
    checkpoint: AbsolutePath | None = None
    input: AbsolutePath | None = None
    precision: PrecisionConfig = PrecisionConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: LoggerConfig = LoggerConfig()
    predict: PredictConfig = PredictConfig()
    export: ExportConfig = ExportConfig()
    # The task checks these two against a schema of its own.
    task: dict[str, Any]
    data: dict[str, Any] = Field(default_factory=dict)
    # The keys that `+` added and `~` removed, so that a resumed run has the same ones.
    added_keys: tuple[str, ...] = ()
    removed_keys: tuple[str, ...] = ()
    # By dotted key, the added values that no schema has. `to_dict` puts each in its place.
    outside_schema: dict[str, Any] = Field(default_factory=dict)
    # By dotted key, the `${...}` that is stored in place of a value from the environment.
    unresolved: dict[str, Any] = Field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the config as it is stored: nested sections of JSON values."""
        values = self.model_dump(mode="json")
        for name in ("outside_schema", "unresolved"):
            for key, value in values.pop(name).items():
                assign(values, key, value)
        values["unresolved_keys"] = list(self.unresolved)
        return {key: value for key, value in values.items() if value or key not in KEY_LISTS}
