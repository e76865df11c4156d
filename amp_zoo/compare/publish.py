"""Compare run folders: print the table, and write `comparison.json` and `report.html`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from amp_zoo.compare import report, table
from amp_zoo.compare.comparison import Comparison, compare
from amp_zoo.compare.pairing import group_runs
from amp_zoo.compare.runs import Run
from amp_zoo.compare.verdict import Margin
from amp_zoo.errors import UserError, not_a_choice
from amp_zoo.runs.storage import atomic_write
from amp_zoo.terminal import say, short_path

COMPARISON_FORMAT = 1


def publish(
    folders: Sequence[Path], out: Path, margins: Mapping[str | None, Margin]
) -> list[Comparison]:
    found = [Run.read(folder) for folder in folders]
    runs = [run for run in found if run.summary.mode == "train"]
    tasks = sorted({run.summary.task for run in runs})
    if unknown := margins.keys() - {None, *tasks}:
        raise UserError(not_a_choice("--margin TASK", unknown.pop(), tasks))
    groups = group_runs(runs)
    results = [(x, [compare(arm, x, groups, margins) for arm in x.arms]) for x in groups]
    comparisons = [comparison for _, some in results for comparison in some]

    notes = [f"{x.name} is no training run, and is left out." for x in found if x not in runs]
    notes += [f"{x.label} has only fp32 runs." for x in groups if not x.arms]
    content = {
        "format": COMPARISON_FORMAT,
        "comparisons": list(map(dataclasses.asdict, comparisons)),
        "notes": notes,
    }
    with atomic_write(out / "comparison.json") as file:
        file.write(json.dumps(content, indent=2, allow_nan=False, default=str).encode() + b"\n")

    notes = [f"{table.title(x)}: {note}" for x in comparisons for note in x.notes] + notes
    notes += [table.EMULATED] * any(x.candidate.emulated for x in comparisons)
    with atomic_write(out / "report.html") as file:
        file.write(report.render(results, notes).encode(errors="backslashreplace"))
    say(table.terminal_table(comparisons) if comparisons else "Nothing was compared with fp32.")
    say("\n".join([*notes, f"Report: {short_path(out / 'report.html')}"]))
    return comparisons
