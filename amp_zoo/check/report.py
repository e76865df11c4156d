"""What a check returns, and how it prints."""

import dataclasses
import textwrap
from typing import Any, Literal, Self

FORMAT = 1  # of the JSON file
_WIDTH = 100
_EXIT_CODES = {"healthy": 0, "faulty": 1, "not_checked": 2}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that did harm in this run.

    Attributes:
        kind: Like "clip_before_unscale" or "overflow". docs/check.md lists them.
        location: The user's line, like "train.py:37".
        module: The module at fault as the script names it, like "model.head", or None.
        step: The optimiser step at which it showed, from 0.
        detail: What was measured, and what follows from it.
        cure: A few lines of code, in the script's own names.
        source: The line of code at `location`.
    """

    kind: str
    location: str
    module: str | None
    step: int
    detail: str
    cure: str
    source: str = ""

    def __str__(self) -> str:
        inside = f" in {self.module}" if self.module else ""
        lines = [f"{self.kind}{inside} at {self.location}, step {self.step}"]
        lines += [f"  > {self.source}"] * bool(self.source)
        lines += [_filled(self.detail, "  "), "  Cure:", textwrap.indent(self.cure, "    ")]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `amp_zoo.watch` or `python -m amp_zoo.check`. Print it to read it.

    Attributes:
        status: "healthy", "faulty", or "not_checked", for which `reason` says why.
        steps: The optimiser steps that were watched, skipped ones included.
        skipped_steps: Those that a GradScaler skipped.
        half_flops_share: The fraction of the FLOPs of matmuls and convolutions that ran in half.
            None if no step could be replayed.
        keep_fp32: The modules that were checked to cure the model's faults, if kept in fp32.
        findings: The faults, in the order in which they showed.
        notes: What did no harm in this run, early warnings, and the limits of the check.
        dtypes: Those of the weights, the layers' outputs, the loss and so on.
        checked: What was examined.
        emulated: Whether CUDA was emulated on a CPU.
        stopped: Why the script was stopped early, or None if it ended by itself.
        fixed: Whether training went on with `keep_fp32` in force.
        reason: Why the status is "not_checked".
        ended_by_error: Whether the script raised, or exited with a failure.
        not_checked: What should have been examined and was not, each with its reason.
        files: The folder that holds what the script wrote, if the check set anything aside.
    """

    status: Literal["healthy", "faulty", "not_checked"]
    steps: int = 0
    skipped_steps: int = 0
    half_flops_share: float | None = None
    keep_fp32: list[str] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    checked: list[str] = dataclasses.field(default_factory=list)
    emulated: bool = False
    stopped: str | None = None
    fixed: bool = False
    reason: str | None = None
    ended_by_error: bool = False
    not_checked: list[str] = dataclasses.field(default_factory=list)
    files: str | None = None

    def with_gap(self, reason: str) -> Self:
        """Return this report with one more thing that was not examined, so it is not healthy."""
        gaps = [reason, *self.not_checked]
        if self.findings:
            return dataclasses.replace(self, status="faulty", reason=None, not_checked=gaps)
        return dataclasses.replace(self, status="not_checked", reason=reason, not_checked=gaps)

    @property
    def healthy(self) -> bool:
        return self.status == "healthy"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as JSON values, with the `format`."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields = {name: x for name, x in values.items() if name != "format"}
        fields["findings"] = [Finding(**x) for x in values["findings"]]
        return cls(**fields)

    def __repr__(self) -> str:
        paragraphs = [_filled(self._headline())]
        paragraphs += [f"{number}. {x}" for number, x in enumerate(self.findings, 1)]
        if self.fixed:
            paragraphs.append(_filled(f"Trained on with {', '.join(self.keep_fp32)} in fp32."))
        if self.dtypes and not self.findings:
            width = max(map(len, self.dtypes))
            rows = [f"  {name:{width}}  {dtype}" for name, dtype in self.dtypes.items()]
            paragraphs.append("\n".join(["Dtypes:", *rows]))
        if self.healthy:
            paragraphs.append(_listed("Checked:", self.checked))
        if self.notes:
            paragraphs.append(_listed("Notes:", self.notes))
        if self.files:
            paragraphs.append(
                f"Your files are as they were. What the script wrote is in {self.files}"
            )
        return "\n\n".join(paragraphs)

    def _headline(self) -> str:
        steps = f"{self.steps} step{'s' * (self.steps != 1)}"
        steps += f" ({self.skipped_steps} skipped)" * bool(self.skipped_steps)
        steps += ", with CUDA emulated on the CPU" * self.emulated
        count = len(self.findings)
        faults = f"{count} fault{'s' * (count != 1)} in {steps}."
        sentences = [faults if count else f"No fault in {steps}."]
        if self.status == "not_checked":
            sentences = [f"Could not check: {self.reason}"]
            sentences += [f"Until then: {faults}"] * bool(self.steps or count)
        if self.half_flops_share is not None:
            sentences.append(f"{self.half_flops_share:.0%} of the FLOPs ran in half.")
        if self.stopped:
            sentences.append(f"The script was stopped early: {self.stopped}.")
        return " ".join(sentences)


def _filled(text: str, indent: str = "", first: str | None = None) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent if first is None else first,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _listed(title: str, items: list[str]) -> str:
    return "\n".join([title, *(_filled(x, "    ", "  - ") for x in items)])
