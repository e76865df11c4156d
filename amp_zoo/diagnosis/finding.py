"""What `amp_zoo.diagnose` and the check both return: findings, notes, and a verdict on them."""

import dataclasses
import textwrap
from typing import Any, Self

from amp_zoo.probe.frames import Line

_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Edit:
    """Puts `text` in the place of a file's characters from `start` up to `end`.

    Each is a line, from 1, and a column, from 0.
    """

    path: str
    start: tuple[int, int]
    end: tuple[int, int]
    text: str

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(values["path"], tuple(values["start"]), tuple(values["end"]), values["text"])


@dataclasses.dataclass(frozen=True)
class Cure:
    """A set of edits to a script. `code` shows the lines that they leave."""

    title: str
    code: str
    edits: tuple[Edit, ...]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that did harm.

    Attributes:
        kind: Like "overflow" or "clip_before_unscale". docs/check.md lists them.
        location: Like "train.py:37", or in a library "kornia/color/hsv.py:42".
        module: The module at fault, like "encoder.norm". None is code outside the modules.
        detail: What was measured, and what follows from it.
        cure: A few lines of code. A diagnosis has one cure for all findings, in its report.
        step: In a training loop, the optimiser step at which it showed, from 0.
        op: The op that does the damage, like "linear" or "mul", if one does.
        source: The line of code at `location`.
        caller: If `location` is in a library, the user's line that calls into it.
        path: The whole path of that file.
        span: The first and the last line of the expression, and its first and last column.
        cures: For a script, the ways to cure it as edits, the smallest first.
        cure_checked: Whether the script has run with `cure`, and had no fault.
    """

    kind: str
    location: str
    module: str | None
    detail: str
    cure: str = ""
    step: int | None = None
    op: str | None = None
    source: str = ""
    caller: str | None = None
    path: str | None = None
    span: list[int | None] = dataclasses.field(default_factory=list)
    cures: list[Cure] = dataclasses.field(default_factory=list)
    cure_checked: bool = False

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        cures = [
            Cure(x["title"], x["code"], tuple(map(Edit.from_dict, x["edits"])))
            for x in values.get("cures", ())
        ]
        return dataclasses.replace(cls(**values), cures=cures)

    @classmethod
    def at(
        cls,
        line: Line | None,
        kind: str,
        detail: str,
        cure: str = "",
        module: str | None = None,
        **rest: Any,
    ) -> Self:
        """Return a finding at a line of code. None stands for all of `loss_fn`."""
        if line is None:
            return cls(kind, "loss_fn", module, detail, cure, **rest)
        span = [line.number, *(line.columns or (line.number, None, None))]
        place: dict[str, Any] = {"source": line.source, "path": line.file, "span": span}
        return cls(kind, str(line), module, detail, cure, **place, **rest)

    @property
    def identity(self) -> tuple[str, str, str | None]:
        """What two findings have in common if they are the same fault."""
        return self.kind, self.location, self.module

    def __str__(self) -> str:
        title = self.kind + f" in {self.module}" * bool(self.module)
        title += " in the model's own forward" * (self.module == "" and bool(self.path))
        title += f": {self.op}" * bool(self.op and self.path)
        title += f" at {self.location}" if self.path else f" in the {self.location}"
        lines = [title + f", step {self.step}" * (self.step is not None)]
        lines += [f"  > {self.source}"] * bool(self.source)
        lines += [f"  (called from {self.caller})"] * bool(self.caller)
        lines += [filled(self.detail, "  ")]
        state = "not run; `--patch FILE` tries it" if self.cures else "not run"
        state = "the script has run with it, and had no fault" if self.cure_checked else state
        lines += [f"  Cure ({state}):", textwrap.indent(self.cure, "    ")] * bool(self.cure)
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Note:
    """Advice, or something that did no harm. `topic` tells it from the other notes."""

    topic: str
    text: str


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Verdict:
    """The part that a diagnosis's report and a check's report have in common."""

    status: str
    emulated: bool = False
    findings: list[Finding] = dataclasses.field(default_factory=list)
    keep_fp32: list[str] = dataclasses.field(default_factory=list)
    half_flops_share: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def healthy(self) -> bool:
        """Whether no fault was found. Needing another loss scale is none: the scaler finds it."""
        return self.status in ("healthy", "needs_loss_scale")

    def _numbered_findings(self) -> list[str]:
        return [f"{number}. {x}" for number, x in enumerate(self.findings, 1)]


def filled(text: str, indent: str = "", first: str | None = None) -> str:
    """Break a paragraph into lines. `first` is the first line's indent, if that is another."""
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent if first is None else first,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
