"""The cells of each table, for the terminal and the report alike."""

import itertools
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from amp_zoo.compare.comparison import Comparison
from amp_zoo.compare.control import CONTROL
from amp_zoo.compare.pairing import spell
from amp_zoo.compare.ranking import Ranking
from amp_zoo.compare.verdict import spell_interval

EMULATED = "Emulated runs show range, rounding and memory. Their time says nothing of a GPU."
_STYLES = {"equivalent": "green", "better": "green", "worse": "red", "failed": "red"}


def number(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.4g}"


def title(comparison: Comparison) -> str:
    return f"{comparison.task} {comparison.precision} {spell(comparison.settings)}".rstrip()


def verdict_row(x: Comparison) -> dict[str, str]:
    """Return one row of the table of verdicts, by column heading."""
    verdict = x.verdict
    if x.too_few_seeds:
        verdict += " (too few seeds)"
    elif x.seeds_needed:
        verdict += f" (needs about {x.seeds_needed} seeds)"
    return {
        "task and precision": title(x),
        "verdict": verdict,
        "seeds": str(len(x.seeds)),
        "metric": x.metric or "n/a",
        "score": number(x.candidate.score),
        "fp32 score": number(x.fp32.score),
        "difference": "n/a" if x.difference is None else f"{x.difference:+.3g}",
        "90% interval": spell_interval(x.interval) if x.interval else "n/a",
        "margin": "n/a" if x.margin is None else f"±{x.margin:.3g}",
    }


def cost_rows(comparisons: Sequence[Comparison]) -> list[dict[str, str]]:
    """Return the table of costs. The control's are fp32's."""
    return _without_empty_columns([_cost_row(x) for x in comparisons if x.precision != CONTROL])


def _cost_row(x: Comparison) -> dict[str, str]:
    ours, fp32 = x.candidate, x.fp32
    on_gpu = ours.peak_memory_bytes is not None
    # Beside fp32's time, an emulated one would be read as a slow-down.
    return {
        "task and precision": title(x),
        "skipped steps": f"{ours.skipped_steps} of {ours.steps}",
        "emulated step time": _milliseconds(ours.step_seconds if ours.emulated else None),
        "step time": _milliseconds(None if ours.emulated else ours.step_seconds),
        "fp32 step time": _milliseconds(None if ours.emulated else fp32.step_seconds),
        "speed-up": f"{x.speed_up:.2f}×" if x.speed_up else "n/a",
        "peak memory": _mebibytes(ours.peak_memory_bytes),
        "fp32 peak memory": _mebibytes(fp32.peak_memory_bytes),
        "activations": _mebibytes(None if on_gpu else ours.activation_bytes),
        "fp32 activations": _mebibytes(None if on_gpu else fp32.activation_bytes),
    }


def _milliseconds(seconds: float | None) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds else "n/a"


def _mebibytes(size: float | None) -> str:
    return f"{size / 2**20:.1f} MiB" if size else "n/a"


def ranking_rows(ranking: Ranking) -> list[dict[str, str]]:
    """Return the table of a ranking, best first."""
    better = "higher" if ranking.higher_is_better else "lower"
    is_mean = any(len(entry.runs) > 1 for entry in ranking.entries)
    metric = f"{'mean ' * is_mean}{ranking.metric or 'score'} ({better} is better)"
    rows = [
        {
            "rank": str(entry.rank or "none"),
            f"{ranking.task} settings": entry.label,
            metric: number(entry.score),
            "range over seeds": " to ".join(map(number, entry.range)) if entry.range else "n/a",
            "runs with a score": f"{len(entry.scores)} of {len(entry.runs)}",
        }
        for entry in ranking.entries
    ]
    return _without_empty_columns(rows)


def _without_empty_columns(rows: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    filled = {name for row in rows for name, cell in row.items() if cell != "n/a"}
    return [{name: cell for name, cell in row.items() if name in filled} for row in rows]


def terminal_tables(comparisons: Sequence[Comparison], rankings: Sequence[Ranking]) -> str:
    """Format the costs, the verdicts and the rankings for a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    with console.capture() as text:
        if costs := cost_rows(comparisons):
            console.print("", _table(costs))
        if comparisons:
            styles = [_STYLES.get(x.verdict) for x in comparisons]
            console.print("", _table([verdict_row(x) for x in comparisons], styles))
        for ranking in rankings:
            console.print("", _table(ranking_rows(ranking), ["bold" if ranking.best else None]))
    return text.get()


def _table(rows: Sequence[dict[str, str]], styles: Sequence[str | None] = ()) -> Table:
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row, style in itertools.zip_longest(rows, styles):
        table.add_row(*row.values(), style=style)
    return table
