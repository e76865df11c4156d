"""The verdict table's cells, for the terminal and the report alike."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from amp_zoo.compare.comparison import Comparison
from amp_zoo.compare.pairing import spell

EMULATED = "Emulated runs show range, rounding and memory. Their time says nothing of a GPU."
_STYLES = {"equivalent": "green", "better": "green", "worse": "red", "failed": "red"}


def number(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.4g}"


def title(comparison: Comparison) -> str:
    return f"{comparison.task} {comparison.precision} {spell(comparison.settings)}".rstrip()


def cells(comparison: Comparison) -> dict[str, str]:
    """Return one row of the table, by column heading."""
    x, ours, fp32 = comparison, comparison.candidate, comparison.fp32
    interval = " to ".join(f"{end:+.3g}" for end in x.interval) if x.interval else "n/a"
    return {
        "verdict": x.verdict + (f" (about {x.seeds_needed} seeds)" if x.seeds_needed else ""),
        "seeds": str(len(x.seeds)),
        "score (fp32)": f"{x.metric or ''} {number(ours.score)} ({number(fp32.score)})".lstrip(),
        "difference": "n/a" if x.difference is None else f"{x.difference:+.3g}",
        "90% interval": interval,
        "margin": "n/a" if x.margin is None else f"±{x.margin:.3g}",
        "skipped": f"{ours.skipped_steps} of {ours.steps}",
        "step (fp32)": _step_time(x),
        "memory (fp32)": _memory(x),
    }


def _step_time(comparison: Comparison) -> str:
    ours, fp32 = comparison.candidate.step_seconds, comparison.fp32.step_seconds
    if not ours:
        return "n/a"
    if comparison.candidate.emulated:
        return f"{ours * 1000:.0f} ms emulated"
    beside = f" ({fp32 * 1000:.0f})" if fp32 else ""
    ratio = f", {comparison.speed_up:.2f}× the speed" if comparison.speed_up else ""
    return f"{ours * 1000:.0f} ms{beside}{ratio}"


def _memory(comparison: Comparison) -> str:
    on_gpu = comparison.candidate.peak_memory_bytes is not None
    ours, fp32 = (
        side.peak_memory_bytes if on_gpu else side.activation_bytes
        for side in (comparison.candidate, comparison.fp32)
    )
    if not ours:
        return "n/a"
    beside = f" ({fp32 / 2**20:.1f})" if fp32 else ""
    return f"{ours / 2**20:.1f} MiB{beside} {'peak' if on_gpu else 'activations'}"


def terminal_table(comparisons: Sequence[Comparison]) -> str:
    """Format the costs and the verdicts as two tables, so that each fits a terminal."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    rows = [cells(comparison) for comparison in comparisons]
    with console.capture() as text:
        for columns in (list(rows[0])[-3:], list(rows[0])[:-3]):
            table = Table("", *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
            for column in table.columns:
                column.overflow = "fold"
            for comparison, row in zip(comparisons, rows, strict=True):
                style = _STYLES.get(comparison.verdict) if "verdict" in columns else None
                table.add_row(title(comparison), *(row[name] for name in columns), style=style)
            console.print("", table)
    return text.get()
