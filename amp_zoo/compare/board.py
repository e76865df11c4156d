"""The comparison for TensorBoard: the verdicts as text, and each seed's difference from fp32."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from amp_zoo.compare import table
from amp_zoo.compare.comparison import Comparison
from amp_zoo.compare.events import Curve, write_events
from amp_zoo.compare.pairing import Arm, Group, pair_by_seed
from amp_zoo.compare.ranking import Ranking
from amp_zoo.compare.runs import Run

_FOLDER = "comparison"
_SUFFIX = ".amp_zoo_comparison"  # marks the event files that the next comparison replaces
# No address can turn that setting off.
_ON_SCALING = "Charts cut off their extremes until you untick *Ignore outliers in chart scaling*."


def write_board(
    out: Path,
    runs: Sequence[Run],
    results: Sequence[tuple[Group, Sequence[Comparison]]],
    rankings: Sequence[Ranking],
    notes: Sequence[str],
) -> str:
    """Write event files below `out`. Return the regex that colours all runs there by precision.

    TensorBoard shows one folder, so a run that lies outside `out` gets a copy of its curves.
    """
    root = out / _FOLDER
    rows = {
        run.path: (group, arm, comparison)
        for group, comparisons in results
        for arm, comparison in zip(group.arms, comparisons, strict=True)
        for run in arm.runs
    }
    curves: dict[Path, dict[str, Curve]] = defaultdict(dict)  # by folder and tag
    labels: dict[Path, str] = {}  # by folder; each label is a colour
    for run in runs:
        label = title = run.summary.precision
        own = {} if run.path.is_relative_to(out) else dict(run.events.curves)
        if run.path in rows:
            group, arm, comparison = rows[run.path]
            label, title = arm.label, f"{title} ({comparison.verdict})"
            tag = f"Difference from fp32/{group.label.replace('/', ' ')}: {comparison.metric}"
            if difference := _difference(run, arm, group, f"metrics/{comparison.metric}"):
                own[tag] = difference
                for side, sign in (("upper", 1), ("lower", -1)):
                    edge = curves[root / "margin" / side].setdefault(tag, {})
                    edge |= dict.fromkeys(difference, sign * (comparison.margin or 0))
                    labels[root / "margin" / side] = "margin"
        if own:
            common = os.path.commonpath([x.path.parent for x in runs])
            folder = root / re.sub(r"[^\w ()]", "_", title) / run.path.relative_to(common)
            curves[folder], labels[folder] = own, label
        if run.path.is_relative_to(out):
            labels[run.path] = label

    _remove_earlier(root)
    # A TensorBoard that is running reads a file only once, so each comparison has a new name.
    name = f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"
    for folder, by_tag in curves.items():
        write_events(folder / name, by_tag)
    comparisons = [comparison for _, some in results for comparison in some]
    write_events(root / name, {"Verdict": _markdown(comparisons, rankings, notes)})
    return _colouring({str(folder.relative_to(out)): x for folder, x in labels.items()})


def _remove_earlier(root: Path) -> None:
    for file in list(root.rglob(f"events.out.tfevents.*{_SUFFIX}")):
        file.unlink()
        with contextlib.suppress(OSError):  # stops at the first folder that holds more
            os.removedirs(file.parent)


def _difference(run: Run, arm: Arm, group: Group, tag: str) -> Curve:
    """Return a run's curve minus its fp32 twin's, at the steps that both have. {} if unpaired."""
    twin = next((twin for x, twin in pair_by_seed(arm, group.baseline)[0] if x is run), None)
    ours, theirs = run.events.curves.get(tag, {}), twin.events.curves.get(tag, {}) if twin else {}
    return {step: ours[step] - theirs[step] for step in ours if step in theirs}


def _colouring(labels: Mapping[str, str]) -> str:
    """Return a regex that gives one colour to each label's runs, or "" if all have one label.

    TensorBoard gives runs the same colour if the regex's groups capture the same in their names.
    """
    names = defaultdict(list)
    for name, label in labels.items():
        names[label].append(name)
    if len(names) < 2:
        return ""
    short = rf"\b({'|'.join(map(re.escape, names))})\b"
    if all(re.findall(short, name)[:1] == [label] for name, label in labels.items()):
        return short
    # The names do not tell, so list them. Each label has an empty group that only its runs reach.
    lists = ("|".join(map(re.escape, members)) for members in names.values())
    return "|".join(f"^(?:{members})$()" for members in lists)


def _markdown(
    comparisons: Sequence[Comparison], rankings: Sequence[Ranking], notes: Sequence[str]
) -> str:
    tables = [[table.verdict_row(x) for x in comparisons], table.cost_rows(comparisons)]
    tables += map(table.ranking_rows, rankings)
    parts = [*map(_markdown_table, filter(None, tables)), *map(_as_text, notes)]
    return "\n\n".join([*parts, _ON_SCALING])


def _markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows that are by column heading. The rule after it keeps two tables apart."""
    heading, *body = (" | ".join(map(_as_text, x)) for x in (rows[0], *(x.values() for x in rows)))
    return "\n".join([heading, " | ".join(["---"] * len(rows[0])), *body, "", "---"])


def _as_text(text: str) -> str:
    """Write each sign as an HTML entity, so that a user's name is neither Markdown nor HTML."""
    return re.sub(r"[^A-Za-z0-9 ]", lambda sign: f"&#{ord(sign[0])};", text)
