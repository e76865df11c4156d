"""What the training loop remembers besides tensors."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class RunState:
    """A run's counters, scores and costs, in memory.

    `runs/checkpoint.py` and `trainer/summary.py` each list the fields that they store, so adding
    one here changes no file format.
    """

    # Where the run stands
    steps: int = 0  # attempted, skipped ones included; so also the number of the next
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    stage: str | None = None  # the last one begun
    set_requires_grad: dict[str, bool] = dataclasses.field(default_factory=dict)  # by begin_stage
    failure: dict[str, Any] | None = None
    stopped_early: str | None = None  # the reason that a callback or `trainer.patience` gave
    patience: dict[str, float] = dataclasses.field(default_factory=dict)  # see patience.py
    ema_total: float = 0.0  # the sum of the factors in the EMA; see engine/options/ema.py
    metrics_bytes: int | None = None  # the length of metrics.jsonl
    tracker_runs: dict[str, str] = dataclasses.field(default_factory=dict)  # ids in wandb or MLflow

    # How it was run
    ranks: int = 1
    compiled: list[str] = dataclasses.field(default_factory=list)
    recompilations: int = 0  # training steps in which something was compiled
    skipped_cuda_graphs: int = 0
    pretrained: dict[str, str] = dataclasses.field(default_factory=dict)
    initial_weights_sha256: str = ""
    batches_sha256: str = ""  # a running hash of all training batches
    # With patience, that hash at each evaluation, by step. Runs that stop apart pair by it.
    batches_sha256_at: dict[str, str] = dataclasses.field(default_factory=dict)
    config_changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    repairs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    early_warnings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    skipped_files: list[str] = dataclasses.field(default_factory=list)  # each with its reason
    data_listing: str = ""  # the files on each side of the split; see data/record.py
    sample_counts: dict[str, int] = dataclasses.field(default_factory=dict)  # by data set

    # Its scores
    primary_metric: str | None = None
    initial_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics_step: int | None = None
    stage_metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    best: dict[str, float] | None = None  # step and value

    # Its costs
    step_seconds: float | None = None
    training_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    activation_bytes: int | None = None
    weight_copy_bytes: int | None = None
    peak_memory_bytes: int | None = None

    @property
    def has_stalled(self) -> bool:
        """Whether the run failed on values that are not finite, and not on an error."""
        return self.failure is not None and "loss_terms" in self.failure
