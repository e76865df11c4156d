"""What a forecast and a port return."""

import dataclasses
from typing import Any, Literal

Curves = dict[str, dict[int, float]]  # by the line of each `backward()`, the loss in each step


@dataclasses.dataclass(frozen=True)
class Forecast:
    """How an fp32 script's first steps would fare under autocast.

    Attributes:
        dtype: "fp16" or "bf16".
        survives: Whether they would need nothing kept in fp32. For fp16, a loss scaler is assumed.
        problems: What would go wrong, each with its `kind`, `op`, `module` and `location`.
        keep_fp32: The modules that would have to stay in fp32.
        half_flops_share: The fraction of the FLOPs that could run in half, with those in fp32.
        activation_bytes: What backward needs of the activations in fp32, in the largest pass.
        saved_bytes: How much less it would need under autocast.
        weight_copy_bytes: The half copies of the weights, which it would need besides.
    """

    dtype: str
    survives: bool
    problems: list[dict[str, Any]]
    keep_fp32: list[str]
    half_flops_share: float | None
    activation_bytes: int
    saved_bytes: int
    weight_copy_bytes: int


def recommended(forecasts: list[Forecast]) -> str:
    """Return the dtype with the fewest problems: in a tie fp16, which more GPUs have."""
    return min(forecasts, key=lambda x: (len(x.problems), x.dtype != "fp16")).dtype


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one run of `--port` is for.

    Attributes:
        plans: Whether it hands in the edits.
        rounds_weights: Whether the first weights are rounded as `dtype` would round them.
        updates: The learning rates to use in each optimiser's step, in order. None skips it.
        is_timed: Whether it runs unwatched, and hands in only its step time.
    """

    dtype: str
    plans: bool = False
    rounds_weights: bool = False
    updates: list[list[float] | None] = dataclasses.field(default_factory=list)
    is_timed: bool = False


@dataclasses.dataclass(frozen=True)
class Port:
    """What came of `--port`.

    The runs are called "fp32", "fp32_rounded", by `dtype`, and if it was needed "fp32_skipping".

    Attributes:
        status: "checked" if the patched script has no fault and its losses follow fp32's.
            "unconfirmed" if a patch was written all the same, and else "not_ported".
        reason: Why it is not "checked".
        patch: The file with the diff.
        command: What applies it.
        changes: What the diff does.
        by_hand: What is left to the user, as code with comments.
        losses: By run and by the line of each `backward()`, the loss in each step.
        gaps: By that line, the `port`'s and the `rounding`'s distance from fp32, the port's from
            fp32_skipping (`beyond_skips`), and the `verdict`.
        skipped_steps: Those that the scaler skipped.
        memory: By run, the live bytes of tensors in the largest pass.
        step_seconds: By run, the median time of a step. It is measured only on a GPU.
        tensorboard: The folder with the curves.
    """

    dtype: str
    status: Literal["checked", "unconfirmed", "not_ported"]
    reason: str | None = None
    patch: str | None = None
    command: str | None = None
    changes: list[str] = dataclasses.field(default_factory=list)
    by_hand: list[str] = dataclasses.field(default_factory=list)
    losses: dict[str, Curves] = dataclasses.field(default_factory=dict)
    gaps: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    skipped_steps: int = 0
    memory: dict[str, int] = dataclasses.field(default_factory=dict)
    step_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    tensorboard: str | None = None
