"""What the rules return, and the record of it all, which decides the status."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from amp_zoo.check.port.results import Forecast
from amp_zoo.check.report import Report
from amp_zoo.diagnosis.finding import Finding, Note


@dataclasses.dataclass(frozen=True)
class EarlyWarning:
    """Trouble that has done no harm yet. It is announced at once, and kept as a note."""

    text: str


@dataclasses.dataclass(frozen=True)
class Covered:
    """A check that has run. It closes the gap of the same topic."""

    topic: object
    text: str | None = None  # what the report lists under "Checked"


@dataclasses.dataclass(frozen=True)
class Gap:
    """A check that applies and has not run. As long as there is one, a script is not healthy."""

    topic: object
    reason: str


@dataclasses.dataclass(frozen=True)
class Withdrawn:
    """Takes back the note of a topic, or the findings of a kind for one that tells it better."""

    topic: str


@dataclasses.dataclass(frozen=True)
class Dtypes:
    """A row of the report's table, like "loss" and "fp32"."""

    name: str
    text: str


@dataclasses.dataclass(frozen=True)
class HalfShare:
    """The fraction of the FLOPs that run in half."""

    fraction: float


@dataclasses.dataclass(frozen=True)
class Memory:
    """The device's live bytes, by their owner."""

    owners: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Fp32Cure:
    """An fp32 set that cures a finding, and whether training goes on with it."""

    patterns: list[str]
    is_applied: bool


@dataclasses.dataclass(frozen=True)
class Explained:
    """The script's error is accounted for by a finding."""

    error: BaseException


Result = (
    Finding
    | Note
    | EarlyWarning
    | Covered
    | Gap
    | Withdrawn
    | Dtypes
    | HalfShare
    | Memory
    | Fp32Cure
    | Explained
    | Forecast
)
Results = Iterator[Result]


class Record:
    """All that the rules have returned so far.

    Attributes:
        with_cures: Adds the edits that cure a finding, as far as the script has been seen.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.with_cures: Callable[[Finding], Finding] = lambda finding: finding
        self.explained_error: BaseException | None = None
        self._as_found: dict[Any, Finding] = {}
        self._notes: dict[str, str] = {}
        self._covered: dict[object, str | None] = {}
        self._gaps: dict[object, str] = {}
        self._dtypes: dict[str, str] = {}
        self._memory: dict[str, int] = {}
        self._forecasts: dict[str, Forecast] = {}
        self._half_share: float | None = None
        self._keep_fp32: list[str] = []
        self._is_fixed = False

    def has_found(self, *kinds: str) -> bool:
        return any(x.kind in kinds for x in self.findings)

    def has_note(self, topic: str) -> bool:
        return topic in self._notes

    def add(self, result: Result, step: int) -> str | None:
        """Take in a result. Return its text if the user should hear of it at once."""
        match result:
            case Finding() if not any(_covers(x, result) for x in self.findings):
                self._notes.pop(result.kind, None)
                step = step if result.step is None else result.step
                self._as_found[result.identity] = dataclasses.replace(result, step=step)
                self.findings.append(self.with_cures(self._as_found[result.identity]))
                return str(self.findings[-1])
            case Note(topic, text) if not self.has_found(topic):
                self._notes[topic] = text
            case EarlyWarning(text):
                self._notes[text] = f"Early warning at step {step}: {text}"
                return self._notes[text]
            case Covered(topic, text):
                self._covered[topic] = text
                self._gaps.pop(topic, None)
            case Gap(topic, reason):
                self._covered.pop(topic, None)
                self._gaps[topic] = reason
            case Withdrawn(topic):
                self._notes.pop(topic, None)
                self.findings = [x for x in self.findings if x.kind != topic]
            case Dtypes(name, text):
                self._dtypes[name] = text
            case HalfShare(fraction):
                self._half_share = fraction
            case Memory(owners) if sum(owners.values()) >= sum(self._memory.values()):
                self._memory = owners
            case Fp32Cure(patterns, is_applied):
                self._keep_fp32 += [x for x in patterns if x not in self._keep_fp32]
                self._is_fixed |= is_applied
            case Forecast():
                self._forecasts[result.dtype] = result
            case Explained(error):
                self.explained_error = error
        return None

    def renew_cures(self) -> None:
        """Make the edits again, as the rest of the loop may have run only after a finding."""
        self.findings = [self.with_cures(self._as_found[x.identity]) for x in self.findings]

    def report(self, steps: int, skipped_steps: int, emulated: bool) -> Report:
        report = Report(
            status="faulty" if self.findings else "healthy",
            steps=steps,
            skipped_steps=skipped_steps,
            half_flops_share=self._half_share,
            keep_fp32=list(self._keep_fp32),
            findings=list(self.findings),
            notes=list(self._notes.values()),
            dtypes=dict(self._dtypes),
            memory=dict(self._memory),
            checked=list(dict.fromkeys(filter(None, self._covered.values()))),
            emulated=emulated,
            forecast=list(self._forecasts.values()),
            fixed=self._is_fixed,
        )
        for reason in reversed(dict.fromkeys(self._gaps.values())):
            report = report.with_gap(reason)
        return report


def _covers(known: Finding, new: Finding) -> bool:
    """Return whether a new finding is a known one, or only the diagnosis of a known sum."""
    is_its_sum = known.kind == "half_running_sum" and new.op is not None
    return known.identity == new.identity or (is_its_sum and known.location == new.location)
