"""Check a script from start to end: protect files, run it, put the files back, and report."""

import dataclasses
import functools
import itertools
import json
import os
import shutil
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import psutil

from amp_zoo.check.options import Options, limits_for, port_command
from amp_zoo.check.port.results import Trial, recommended
from amp_zoo.check.report import Report
from amp_zoo.check.runner import output, patching, porting
from amp_zoo.check.runner.drafts import Draft
from amp_zoo.check.runner.files import checks
from amp_zoo.check.runner.inside import notebook
from amp_zoo.check.runner.interpreter import other_python, this_python
from amp_zoo.check.runner.ranks import Ranks, check_name, torchrun_ranks
from amp_zoo.check.runner.supervisor import Supervisor
from amp_zoo.check.runner.watchdog import Watchdog
from amp_zoo.errors import UserError, require_path

_LONGEST_TEMPORARY_FOLDER = 60  # characters; a socket's whole path has at most 103

_drafts_run = itertools.count(1)


def require_runnable(options: Options) -> None:
    """Refuse a script that is not there, or a notebook that needs Jupyter, before anything runs."""
    if options.patch and torchrun_ranks():
        option = "--port" if options.port else "--patch"
        raise UserError(f"{option} starts the script again, which it cannot do under torchrun.")
    if options.is_module:
        package = options.target.partition(".")[0] or "-"
        if not (
            options.python or find_spec(package) or PathFinder.find_spec(package, [str(Path.cwd())])
        ):
            raise UserError(f"No module is named {options.target}.")
    elif require_path(Path(options.target), "The script").suffix == ".ipynb":
        notebook.compiled_cells(Path(options.target))


def check(options: Options) -> int:
    """Check the script, print the report, and return the exit code."""
    python = [other_python(options.python)] if options.python else this_python()
    ranks = torchrun_ranks()
    is_first = ranks is None or ranks.rank == 0
    if ranks:
        ranks.join()
    earlier = checks.finish_killed_checks() + (checks.take_messages() if is_first else [])
    for text in [*earlier, *[_announcement(options)] * is_first]:
        output.say(text)
    if options.port:
        report = porting.ported(options, functools.partial(_run_trial, python))
    else:
        report, was_interrupted, _ = _run(options, python, ranks)
        if not is_first:
            return 0  # on any other code, torchrun would end rank 0 before it has reported
        if options.patch and not was_interrupted:
            report = _with_patch(report, options.patch, functools.partial(_try, options, python))
        if report.forecast and report.steps:
            command = port_command(options, recommended(report.forecast))
            report = dataclasses.replace(report, port_command=command)
    if ranks and any(x.cures for x in report.findings):
        earlier.append("`--patch` can try the cures only in a run without torchrun.")
    report = dataclasses.replace(report, notes=list(dict.fromkeys(report.notes + earlier)))
    output.write(1, f"\n{report}\n")
    if options.json and (ranks is None or int(os.environ.get("RANK", 0)) == 0):
        try:
            options.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n")
        except OSError as error:
            output.say(f"{options.json} could not be written: {error.strerror}.")
            return 2
    return report.exit_code


def _with_patch(report: Report, file: Path, run: patching.Run) -> Report:
    try:
        return patching.patched(report, file, run)
    except OSError as error:
        note = f"No patch was written: {error.strerror} ({error.filename})."
        return dataclasses.replace(report, notes=[note, *report.notes])


def _try(options: Options, python: list[str], attempt: patching.Attempt) -> Report | None:
    output.say(f"Running it again. {' '.join(x.title for _, x in attempt.cures)}")
    report, was_interrupted, _ = _run_trial(python, options, attempt.draft, None)
    return None if was_interrupted else report


def _run_trial(
    python: list[str], options: Options, draft: Draft | None, trial: Trial | None
) -> porting.Outcome:
    """Run the script. Of a draft, throw away what it wrote."""
    outcome = _run(options, python, None, draft, trial)
    if draft and outcome.report.files:
        shutil.rmtree(Path(outcome.report.files).parent, ignore_errors=True)
    return outcome


def _run(
    options: Options,
    python: list[str],
    ranks: Ranks | None,
    draft: Draft | None = None,
    trial: Trial | None = None,
) -> porting.Outcome:
    """Run the script once, or quietly a draft of it, and leave nothing of it behind.

    On rank 0, the report is that of all ranks.
    """
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix=".amp_zoo_", dir=parent) as temporary:
        scratch = Path(temporary).resolve()
        name = ranks.name if ranks else check_name(psutil.Process())
        name += f"_draft{next(_drafts_run)}" if draft else ""
        protected = None if options.write else checks.ProtectedCheck(name, scratch)
        # If an error of ours skips its dismissal, it cleans up as it does after a kill.
        watchdog = Watchdog(scratch, protected.alive_file if protected else None)
        supervisor = Supervisor(options, scratch, protected, ranks, draft, trial)
        with output.terminal_restored():
            report = supervisor.run(python, watchdog)
        notes = report.notes + supervisor.notes + (protected.protection.notes if protected else [])
        report = dataclasses.replace(report, notes=notes)
        if ranks:
            ranks.mark(is_early=bool(report.stopped or report.ended_by_error))
            ranks.hand_in(report)
        if ranks is None or ranks.rank == 0:
            report = ranks.collect() if ranks else report
            report = _with_files(report, protected.finish()) if protected else report
        watchdog.dismiss()
    return porting.Outcome(report, supervisor.was_interrupted, supervisor.measured)


def _with_files(report: Report, outcome: checks.Outcome) -> Report:
    notes, files = report.notes + outcome.notes, str(outcome.files) if outcome.files else None
    if outcome.failures:  # `files` would say that all is as it was
        notes += [*outcome.failures, *[f"What the script wrote is in {files}."] * bool(files)]
        report = report.with_gap("some files could not be put back. The notes name them.")
        files = None
    return dataclasses.replace(report, notes=notes, files=files)


def _announcement(options: Options) -> str:
    steps, seconds = limits_for(options.steps, is_alone=True)
    until = f"after {steps} steps" + (f" or {seconds:.0f} s" if seconds else "")
    files = (
        "writes its files as usual"
        if options.write
        else "your files are put back afterwards (--write keeps its changes)"
    )
    ending = f"It is stopped {until}." if steps else "It runs to its end."
    return f"{options.target} really runs, and {files}. {ending}"
