"""What a check returns, and how it prints."""

import dataclasses
from typing import Any, Literal, Self

from amp_zoo.check.port import wording
from amp_zoo.check.port.results import Forecast, Port
from amp_zoo.check.port.wording import in_megabytes
from amp_zoo.diagnosis.finding import Finding, Verdict, counted, filled

FORMAT = 1  # of the JSON file
_EXIT_CODES = {"healthy": 0, "faulty": 1, "not_checked": 2}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report(Verdict):
    """The result of `amp_zoo.watch` or `python -m amp_zoo.check`. Print it to read it.

    Attributes:
        status: "healthy", "faulty", or "not_checked", for which `reason` says why.
        steps: The optimiser steps that were watched, skipped ones included.
        skipped_steps: Those that a GradScaler skipped.
        half_flops_share: The fraction of the FLOPs of matmuls and convolutions that ran in half.
            None if no pass was recorded.
        keep_fp32: The modules that were checked to cure the model's faults, if kept in fp32.
        findings: The faults, in the order in which they showed.
        notes: What did no harm in this run, early warnings, and the limits of the check.
        dtypes: Those of the weights, the layers' outputs, the loss and so on.
        memory: The live bytes of tensors on the device, by their owner, in the largest pass.
        checked: What was examined.
        emulated: Whether CUDA was emulated on a CPU.
        stopped: Why the script was stopped early, or None if it ended by itself.
        fixed: Whether training went on with `keep_fp32` in force.
        reason: Why the status is "not_checked".
        ended_by_error: Whether the script raised, or exited with a failure.
        not_checked: What should have been examined and was not, each with its reason.
        files: The folder that holds what the script wrote, if the check set anything aside.
        patch: The command that applies the patch, if `--patch` has written one.
        forecast: For a script that runs nothing in half, how it would fare in fp16 and in bf16.
        port_command: The command that ports such a script.
        port: What came of `--port`. With a patch, all else is about the patched script.
    """

    status: Literal["healthy", "faulty", "not_checked"]
    steps: int = 0
    skipped_steps: int = 0
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    memory: dict[str, int] = dataclasses.field(default_factory=dict)
    checked: list[str] = dataclasses.field(default_factory=list)
    stopped: str | None = None
    fixed: bool = False
    reason: str | None = None
    ended_by_error: bool = False
    not_checked: list[str] = dataclasses.field(default_factory=list)
    files: str | None = None
    patch: str | None = None
    forecast: list[Forecast] = dataclasses.field(default_factory=list)
    port_command: str | None = None
    port: Port | None = None

    def with_gap(self, reason: str) -> Self:
        """Return this report with one more thing that was not examined, so it is not healthy."""
        gaps = [reason, *self.not_checked]
        if self.findings:
            return dataclasses.replace(self, status="faulty", reason=None, not_checked=gaps)
        return dataclasses.replace(self, status="not_checked", reason=reason, not_checked=gaps)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes as JSON values, with the `format`."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields = {name: x for name, x in values.items() if name != "format"}
        fields["findings"] = list(map(Finding.from_dict, values["findings"]))
        fields["forecast"] = [Forecast(**x) for x in values.get("forecast", ())]
        fields["port"] = values.get("port") and Port(**values["port"])
        return cls(**fields)

    def __repr__(self) -> str:
        paragraphs = [filled(self._headline()), *self._numbered_findings()]
        if self.port:
            paragraphs[0] = filled(wording.port_headline(self.port, self._headline()))
        if self.fixed:
            paragraphs.append(filled(f"Trained on with {', '.join(self.keep_fp32)} in fp32."))
        is_brief = bool(self.findings or self.port)
        if self.dtypes and not is_brief:
            paragraphs.append(_table("Dtypes:", self.dtypes))
        if self.memory and not is_brief:
            sizes = {name: in_megabytes(x) for name, x in self.memory.items()}
            paragraphs.append(_table("Memory of live tensors:", sizes))
        if self.checked and not is_brief:
            paragraphs.append(_listed("Checked:", self.checked))
        if gaps := [x for x in self.not_checked if x != self.reason]:
            paragraphs.append(_listed("Not checked:", [x[0].upper() + x[1:] for x in gaps]))
        if self.notes:
            paragraphs.append(_listed("Notes:", self.notes))
        if self.patch and not self.port:
            paragraphs.append(f"With the patch, the script has no fault. Apply it: {self.patch}")
        if self.files:
            paragraphs.append(
                f"Your files are as they were. What the script wrote is in {self.files}"
            )
        if self.forecast:
            paragraphs += wording.forecast_paragraphs(self.forecast, self.port_command)
        if self.port:
            paragraphs += wording.port_paragraphs(self.port, self.emulated)
        return "\n\n".join(paragraphs)

    def _headline(self) -> str:
        steps = counted(self.steps, "step") if self.steps else "a run with no optimiser step"
        steps += f" ({self.skipped_steps} skipped)" * bool(self.skipped_steps)
        steps += ", with CUDA emulated on the CPU" * self.emulated
        count = len(self.findings)
        faults = f"{counted(count, 'fault')} in {steps}."
        sentences = [faults if count else f"No fault in {steps}."]
        if self.status == "not_checked" and not self.port:
            sentences = [f"Could not check: {self.reason}"]
            sentences += [f"No fault showed in what was seen of {steps}."] * bool(self.steps)
        if self.half_flops_share is not None:
            sentences.append(f"{self.half_flops_share:.0%} of the FLOPs ran in half.")
        if matmuls := self.dtypes.get("matmuls"):
            sentences.append(f"The matmuls are {matmuls}.")
        if self.stopped:
            sentences.append(f"The script was stopped early: {self.stopped}.")
        return " ".join(sentences)


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {x}" for name, x in rows.items())])


def _listed(title: str, items: list[str]) -> str:
    return "\n".join([title, *(filled(x, "    ", "  - ") for x in items)])
