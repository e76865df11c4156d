"""What a diagnosis returns, and how it prints."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from typing import Any, Literal

from amp_zoo.diagnosis.survey import ModuleRow

_WIDTH = 100
_TORCH_NAMES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}


@dataclasses.dataclass(frozen=True)
class Finding:
    module: str | None  # as in named_modules(); None is loss_fn itself
    kind: str  # overflow, underflow, rounding, nan_gradient, dtype_error or lost_gradient
    op: str
    location: str  # like file.py:42
    source: str  # that line
    detail: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    status: Literal["healthy", "needs_loss_scale", "faulty", "broken_in_fp32"]
    dtype: str
    emulated: bool
    passes: int = 0  # forward and backward
    findings: list[Finding] = dataclasses.field(default_factory=list)
    keep_fp32: list[str] = dataclasses.field(default_factory=list)
    already_kept: list[str] = dataclasses.field(default_factory=list)
    cured: bool = False  # a pass with keep_fp32 was healthy
    half_flops_share: float | None = None  # with keep_fp32
    loss_scale: float | None = None
    gradient_error: float | None = None  # relative to fp32; None if it is not finite
    noise_floor: float | None = None
    loss_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    loss_dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    modules: list[ModuleRow] = dataclasses.field(default_factory=list)

    @property
    def healthy(self) -> bool:
        """Needing another loss scale is no fault: the scaler finds it."""
        return self.status in ("healthy", "needs_loss_scale")

    def to_dict(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **dataclasses.asdict(self)}

    def table(self) -> str:
        """Each module's dtypes and range, and its own ops that run in half, before any cure."""
        header = ["module", "input", "output", "weights", "output range", "headroom", "ops in half"]
        rows = [header, *map(_cells, self.modules)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def __repr__(self) -> str:
        paragraphs = [self._headline()]
        paragraphs += [_described(number, x) for number, x in enumerate(self.findings, 1)]
        paragraphs += [self._cure()] if self.findings else []
        return "\n\n".join([*paragraphs, *(textwrap.fill(note, _WIDTH) for note in self.notes)])

    def _headline(self) -> str:
        where = f"{self.dtype}{' (emulated)' if self.emulated else ''}"
        if self.status == "broken_in_fp32":
            return "Already broken in fp32, so half precision is not the cause."
        if self.findings:
            return f"{len(self.findings)} fault{'s' * (len(self.findings) > 1)} in {where}."
        dtypes = " and ".join(sorted(set(self.loss_dtypes.values())))
        scale = f" at a loss scale of {self.loss_scale:g}" if self.loss_scale else ""
        return textwrap.fill(
            f"Healthy in {where}. The gradient is {self.gradient_error:.2%} off fp32's{scale}; "
            f"rounding the weights alone gives {self.noise_floor:.2%}. {self.half_flops_share:.1%} "
            f"of the FLOPs run in {self.dtype}, and the loss is {dtypes}.",
            _WIDTH,
        )

    def _cure(self) -> str:
        if not self.keep_fp32:
            return "No fp32 set cures this."
        names = [*self.already_kept, *self.keep_fp32]
        lead = (
            f"Checked: with this fp32 set it is healthy, and {self.half_flops_share:.1%} of the "
            f"FLOPs stay in {self.dtype}."
            if self.cured
            else "This fp32 set cures only a part."
        )
        dtype = _TORCH_NAMES[self.dtype]
        python = f"amp_zoo.autocast(model, dtype={dtype}, keep_fp32={json.dumps(names)})"
        return f"{lead}\n  Hydra:  {_override(names)}\n  Python: with {python}:"


def _override(names: Sequence[str]) -> str:
    """Hydra would read a name like 0 or 1.10 as a number."""
    words = [
        x if x[:1].isalpha() and x.replace(".", "_").isidentifier() else f'"{x}"' for x in names
    ]
    return f"'precision.keep_fp32=[{','.join(words)}]'"


def _described(number: int, finding: Finding) -> str:
    module = "loss_fn" if finding.module is None else finding.module or "the model's own forward"
    lines = [finding.source] * bool(finding.source) + textwrap.wrap(finding.detail, _WIDTH - 3)
    title = f"{number}. {finding.kind} in {module}: {finding.op} at {finding.location}"
    return "\n   ".join([title, *lines])


def _cells(row: ModuleRow) -> list[str]:
    span = "" if row.lowest is None else f"{row.lowest:.3g} to {row.highest:.3g}"
    return [
        row.module or "(model)",
        *("+".join(dtypes) for dtypes in (row.inputs, row.outputs, row.weights)),
        f"{span} ({row.not_finite} not finite)".lstrip() if row.not_finite else span,
        "" if row.headroom is None else f"{row.headroom:.2g}×",
        " ".join(row.half_ops),
    ]
