"""Compare or rank run folders: print the tables, and write them for the browser and as JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from amp_zoo.compare import report, table
from amp_zoo.compare.board import write_board
from amp_zoo.compare.comparison import Comparison, compare_group
from amp_zoo.compare.files import REPORT, REPORT_FILES, RESULTS, require_no_foreign_files
from amp_zoo.compare.pairing import group_runs
from amp_zoo.compare.ranking import Ranking, rank_runs
from amp_zoo.compare.runs import Run
from amp_zoo.compare.verdict import Margin
from amp_zoo.compare.viewing import tensorboard_command, tensorboard_url
from amp_zoo.errors import UserError, not_a_choice
from amp_zoo.runs.storage import atomic_write
from amp_zoo.runs.terminal import say, short_path

COMPARISON_FORMAT = 1


def publish(
    folders: Sequence[Path], out: Path, margins: Mapping[str | None, Margin]
) -> list[Comparison]:
    """Judge each precision against fp32. Where no run has an fp32 twin, rank the runs."""
    require_no_foreign_files(out, REPORT_FILES)
    found = [Run.read(folder) for folder in folders]
    runs = [run for run in found if run.summary.mode == "train"]
    tasks = sorted({run.summary.task for run in runs})
    if unknown := margins.keys() - {None, *tasks}:
        raise UserError(not_a_choice("--margin TASK", unknown.pop(), tasks))
    has_one_precision = len({run.summary.precision for run in runs}) == 1
    groups = [] if has_one_precision else group_runs(runs)
    results = [(group, compare_group(group, groups, margins)) for group in groups]
    comparisons = [comparison for _, some in results for comparison in some]
    rankings = [] if any(x.baseline and x.arms for x in groups) else rank_runs(runs)

    notes = [f"{x.name} is no training run, and is left out." for x in found if x not in runs]
    notes += [f"{x.label} has only fp32 runs." for x in groups if not x.arms]
    notes += [note for ranking in rankings for note in ranking.notes()]
    content = {
        "format": COMPARISON_FORMAT,
        "comparisons": list(map(dataclasses.asdict, comparisons)),
        "rankings": [ranking.to_dict() for ranking in rankings],
        "notes": notes,
    }
    with atomic_write(out / RESULTS) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False, default=str).encode() + b"\n")

    notes = [f"{table.title(x)}: {note}" for x in comparisons for note in x.notes] + notes
    notes += [table.EMULATED] * any(run.summary.backend == "emulated" for run in runs)
    with atomic_write(out / REPORT) as file:
        file.write(report.render(results, rankings, notes).encode(errors="backslashreplace"))
    colouring = write_board(out, runs, results, rankings, notes)
    say(table.terminal_tables(comparisons, rankings) or "Nothing was compared with fp32.")
    best = [line for ranking in rankings for line in _name_the_best(ranking)]
    say("\n".join([*notes, *best, f"Report: {short_path(out / REPORT)}"]))
    say(f"TensorBoard: {tensorboard_command(out)}\n  then open {tensorboard_url(colouring)}")
    return comparisons


def _name_the_best(ranking: Ranking) -> list[str]:
    if (best := ranking.best) is None:
        return []
    score = f"{ranking.metric} {table.number(best.score)}"
    return [f"Best: {best.label}, with {score}, in {short_path(best.best_run.result)}"]
