"""`--patch`: try the cures on a draft of the script, until a run of it has no fault."""

import dataclasses
import heapq
import itertools
import shlex
from collections.abc import Callable
from pathlib import Path

from amp_zoo.check.report import Report
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.diagnosis.finding import Cure, Finding

MOST_RUNS = 12


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A draft, and each finding with the cure that was applied for it."""

    draft: Draft
    cures: list[tuple[Finding, Cure]]


Run = Callable[[Attempt], Report | None]  # None if the user has ended the check


def find_patch(
    report: Report, run: Run, start: Draft | None = None
) -> tuple[Attempt | None, list[str]]:
    """Return the smallest set of cures that leaves a healthy run, and what came of the others.

    A cure may bring the next fault to light, as fp32 weights do a missing cast. So each run's
    first finding is cured in turn. Of all that could be tried next, the one that has passed over
    the fewest smaller cures goes first.
    """
    waiting: list[tuple[int, int, int, Attempt]] = []
    failures: list[str] = []
    order = itertools.count()

    def add_cures(attempt: Attempt, cost: int, findings: list[Finding]) -> None:
        finding = next((x for x in findings if x.cures), None)
        for rank, cure in enumerate(finding.cures if finding else ()):
            assert finding is not None
            after = Attempt(attempt.draft.edited(cure.edits), [*attempt.cures, (finding, cure)])
            heapq.heappush(waiting, (cost + rank + 1, len(after.cures), next(order), after))

    add_cures(Attempt(start or Draft(), []), 0, report.findings)
    while waiting and len(failures) < MOST_RUNS:
        cost, _, _, attempt = heapq.heappop(waiting)
        if (result := run(attempt)) is None:
            break
        if (why := _shortfall(result, report)) is None:
            return attempt, failures
        failures.append(f"{' '.join(x.title for _, x in attempt.cures)} Then {why}")
        cured = {_essence(x) for x, _ in attempt.cures}
        is_progress = cured.isdisjoint(map(_essence, result.findings[:1]))
        add_cures(attempt, cost, result.findings if is_progress else [])
    return None, failures


def patched(report: Report, file: Path, run: Run) -> Report:
    """Write the patch if one works, and return the report with what came of that."""
    nothing = f"No patch was written to {file.name}" + ", which is an older file" * file.exists()
    if not report.findings:
        return _with_note(report, f"{nothing}. There was no finding to cure.")
    attempt, failures = find_patch(report, run)
    if attempt is None:
        why = "No cure gave a run with no fault." if failures else "No cure could be run as edits."
        tried = [f"Tried: {x}" for x in failures]
        return _with_note(report, f"{nothing}. {why}", *tried)
    file.write_bytes(attempt.draft.diff())
    first = attempt.cures[0][0]
    findings = [
        dataclasses.replace(x, cure="# The same patch cures this.", cures=[], cure_checked=True)
        for x in report.findings
    ]
    findings[report.findings.index(first)] = dataclasses.replace(
        first,
        cure="\n".join(x.code for _, x in attempt.cures),
        cures=[attempt.cures[0][1]],
        cure_checked=True,
    )
    return dataclasses.replace(report, findings=findings, patch=how_to_apply(file, attempt.draft))


def how_to_apply(file: Path, draft: Draft) -> str:
    name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    folder = f" -d {shlex.quote(str(draft.folder))}" * (draft.folder != Path.cwd())
    binary = " --binary" * any(b"\r\n" in x for x in draft.files.values())
    return f"patch -p1{binary}{folder} < {shlex.quote(str(name))}"


def _shortfall(result: Report, original: Report) -> str | None:
    """Return why a run proves no cure, or None if it does."""
    if result.findings:
        return f"there was {result.findings[0].kind} at `{result.findings[0].source}`."
    if result.status != "healthy":
        return result.reason
    last = max(x.step or 0 for x in original.findings)
    if result.stopped and result.steps <= last < original.steps:
        return f"it was stopped before step {last}, where the fault had shown."
    return None


def _essence(finding: Finding) -> tuple[str, str | None, str]:
    """Return what a fault keeps when edits move its line."""
    is_the_modules = finding.module and finding.kind != "dtype_error"
    return finding.kind, finding.module, "" if is_the_modules else finding.source


def _with_note(report: Report, *notes: str) -> Report:
    return dataclasses.replace(report, notes=[*notes, *report.notes])
