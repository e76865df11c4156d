"""`--port`: run an fp32 script, add AMP to a draft of it, check that, and compare the two."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from amp_zoo.check.options import Options
from amp_zoo.check.port import gap
from amp_zoo.check.port.results import Curves, Port, Trial
from amp_zoo.check.port.tensorboard import write_curves
from amp_zoo.check.report import Report
from amp_zoo.check.runner import output, patching
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.diagnosis.finding import Edit

_FEWEST_UPDATES = 3  # after fewer, the losses say nothing about the gradients


class Outcome(NamedTuple):
    """One run. `measured` is what its processes have handed in for a `Trial`."""

    report: Report
    was_interrupted: bool
    measured: dict[str, Any]


Run = Callable[[Options, Draft | None, Trial], Outcome]  # with a draft, even an empty one, quietly


class _NotPorted(Exception):
    """The message says why, as a sentence with no capital."""


def ported(options: Options, run: Run) -> Report:
    """Port the script, write the patch and the curves, and return the report on it all."""
    os.environ.setdefault("PYTHONHASHSEED", "0")  # a vocabulary may take its order from a set
    return _Porting(options, run).report()


class _Porting:
    def __init__(self, options: Options, run: Run) -> None:
        assert options.port and options.patch
        self._options, self._run, self._file = options, run, options.patch
        self._port = Port(options.port, "not_ported")
        self._trial = Trial(options.port)
        self._fp32 = self._latest = run(options, None, Trial(options.port, plans=True))
        self._notes: list[str] = []
        if self._fp32.report.stopped:  # a time limit would stop each run at another step
            self._options = dataclasses.replace(options, steps=max(self._fp32.report.steps, 1))

    def report(self) -> Report:
        try:
            draft, half = self._cured(self._first_draft())
            self._compare(draft, half)
            self._write(draft)
            report = dataclasses.replace(half.report, patch=self._port.command)
        except _NotPorted as error:
            self._set(status="not_ported", reason=str(error), changes=[], gaps={})
            report = self._fp32.report
        notes, files = [*self._notes, *report.notes], self._fp32.report.files
        report = dataclasses.replace(report, port=self._port, notes=notes, files=files)
        return report.with_gap(self._port.reason) if self._port.reason else report

    def _set(self, **fields: Any) -> None:
        self._port = dataclasses.replace(self._port, **fields)

    def _again(self, text: str, draft: Draft, **purpose: Any) -> Outcome:
        output.say(text)
        outcome = self._run(self._options, draft, dataclasses.replace(self._trial, **purpose))
        if outcome.was_interrupted:
            raise _NotPorted("it was interrupted.")
        return outcome

    def _first_draft(self) -> Draft:
        report, was_interrupted, measured = self._fp32
        if was_interrupted:
            raise _NotPorted("it was interrupted.")
        plan = measured.get("plan")
        if plan and plan["reason"] and not report.ended_by_error:
            self._set(by_hand=plan["by_hand"])
            raise _NotPorted(f"{plan['reason']}.")
        if not (plan and report.healthy):
            raise _NotPorted(f"as it is, {report.reason or 'the script has a fault.'}")
        self._set(changes=plan["changes"], by_hand=plan["by_hand"])
        self._notes += plan["notes"]
        draft = Draft()
        for stage in plan["stages"]:
            draft = draft.edited([Edit.from_dict(x) for x in stage])
        return draft

    def _cured(self, draft: Draft) -> tuple[Draft, Outcome]:
        """Check the draft, and add the cures for what the check finds."""

        def run(attempt: patching.Attempt) -> Report:
            titles = " ".join(x.title for _, x in attempt.cures)
            self._latest = self._again(f"Running the port again. {titles}", attempt.draft)
            return self._latest.report

        first = self._again(f"Running the port to {self._port.dtype}.", draft)
        if not (first.report.findings or first.report.ended_by_error):
            return draft, first
        attempt, failures = patching.find_patch(first.report, run, start=draft)
        if attempt is None:
            self._notes += [f"Tried: {x}" for x in failures]
            raise self._failure(draft, first.report)
        cures = [f"For the {x.kind} at `{x.source}`: {cure.title}" for x, cure in attempt.cures]
        self._set(changes=[*self._port.changes, *cures])
        return attempt.draft, self._latest

    def _failure(self, draft: Draft, report: Report) -> _NotPorted:
        """Leave the user the draft, and what the check said of it."""
        start = f"# Start from this diff:\n{draft.diff().decode(errors='replace')}"
        faults = [
            f"# Then mend this, at its line in the patched file:\n{x}" for x in report.findings
        ]
        self._set(by_hand=[start, *faults, *self._port.by_hand])
        if not report.findings:
            return _NotPorted(f"with AMP, {report.reason}")
        fault = report.findings[0]
        return _NotPorted(
            f"with AMP there is {fault.kind} at `{fault.source}`, and no cure worked."
        )

    def _compare(self, draft: Draft, half: Outcome) -> None:
        dtype, report = self._port.dtype, half.report
        text = "Running fp32 again with its first weights rounded, to see what rounding alone does."
        runs = {"fp32": self._fp32, "fp32_rounded": self._again(text, Draft(), rounds_weights=True)}
        runs[dtype] = half
        losses, gaps = _judged(runs, dtype)
        if report.skipped_steps and any(x["verdict"] == "apart" for x in gaps.values()):
            text, updates = "Running fp32 with the same steps skipped.", half.measured["updates"]
            runs["fp32_skipping"] = self._again(text, Draft(), updates=updates)
            losses, gaps = _judged(runs, dtype)
        memory = {
            x: sum(runs[x].report.memory.values()) for x in ("fp32", dtype) if runs[x].report.memory
        }
        reason = _doubt(report, gaps)
        self._set(status="unconfirmed" if reason else "checked", reason=reason, losses=losses)
        self._set(gaps=gaps, skipped_steps=report.skipped_steps, memory=memory)
        if not report.emulated:
            self._time({"fp32": Draft(), dtype: draft})

    def _time(self, drafts: dict[str, Draft]) -> None:
        runs = {k: self._again(f"Timing {k}.", x, is_timed=True) for k, x in drafts.items()}
        if all("step_seconds" in x.measured for x in runs.values()):
            self._set(step_seconds={k: x.measured["step_seconds"] for k, x in runs.items()})

    def _write(self, draft: Draft) -> None:
        try:
            self._file.write_bytes(draft.diff())
        except OSError as error:
            raise _NotPorted(f"{error.filename} could not be written: {error.strerror}.") from None
        self._set(patch=str(self._file), command=patching.how_to_apply(self._file, draft))
        folder = self._file.with_name(f"{self._file.stem}_curves")
        try:
            write_curves(folder, self._port.losses)
        except OSError as error:
            self._notes.append(f"The curves could not be written to {folder}: {error.strerror}.")
        else:
            is_near = folder.is_relative_to(Path.cwd())
            self._set(tensorboard=str(folder.relative_to(Path.cwd()) if is_near else folder))


def _judged(runs: dict[str, Outcome], dtype: str) -> tuple[dict[str, Curves], dict[str, Any]]:
    """Return each run's curves, and the verdict on each of the port's."""
    lines = [line for line, _ in runs["fp32"].measured.get("losses", ())]
    losses = {name: _curves(x, lines) for name, x in runs.items()}
    others = [losses.get(x, {}) for x in ("fp32_rounded", dtype, "fp32_skipping")]
    curves = {line: x for line, x in losses["fp32"].items() if x}
    return losses, {k: gap.judged(x, *(y.get(k, {}) for y in others)) for k, x in curves.items()}


def _curves(outcome: Outcome, lines: list[str]) -> Curves:
    """Name a run's curves by the fp32 script's lines, which the patch moves."""
    curves = (dict(x) for _, x in outcome.measured.get("losses", ()))
    names = [x + f" ({lines[:i].count(x) + 1})" * (x in lines[:i]) for i, x in enumerate(lines)]
    return dict(zip(names, curves, strict=False))


def _doubt(report: Report, gaps: dict[str, dict[str, Any]]) -> str | None:
    """Return why a port with no fault is not to be called checked, if anything says so."""
    if not report.healthy:
        return report.reason
    if report.steps - report.skipped_steps < _FEWEST_UPDATES:
        return f"it applied under {_FEWEST_UPDATES} steps, which is too few to compare."
    if not (gaps and report.half_flops_share):
        return "no matmul or convolution ran in half."
    apart = [line for line, x in gaps.items() if x["verdict"] == "apart"]
    return (
        f"the loss at {apart[0]} is farther from fp32's than rounding explains." if apart else None
    )
