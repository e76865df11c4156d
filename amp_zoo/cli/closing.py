"""The table that ends a run: its results, where they are, and what to run next."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from amp_zoo.runs.folder import RunFolder
from amp_zoo.terminal import say, short_path

_SAFER = {"half": "amp", "amp_naive": "amp", "amp": "amp_bf16", "amp_bf16": "fp32"}


def print_closing(summary: Mapping[str, Any], folder: RunFolder, suggest_next: bool) -> None:
    """Print a run's status and metrics, and with `suggest_next`, commands to run next."""
    console = Console(markup=False, highlight=False, emoji=False)
    emulated = " (emulated)" if summary["backend"] == "emulated" else ""
    results = {"predict": folder.predictions, "export": folder.weights_file}.get(
        summary["mode"], folder.path
    )
    lines = [f"\n{summary['task']} in {summary['precision']}{emulated}: {summary['status']}"]
    if summary["metrics"]:
        with console.capture() as table:
            console.print(_table(summary))
        lines.append(table.get())
    if len(summary["stages"]) > 1 and (metric := summary["primary_metric"]):
        scores = [f"{x['name']} {_number(x['metrics'].get(metric))}" for x in summary["stages"]]
        lines.append(f"{metric} after each stage: {', '.join(scores)}")
    if reason := summary.get("stopped_early"):
        lines.append(f"Stopped early: {reason}")
    if added := [name for repair in summary.get("repairs", ()) for name in repair["keep_fp32"]]:
        lines.append(f"Repaired by keeping in fp32: {', '.join(added)}")
    if left_out := summary.get("skipped_files"):
        lines.append(f"Broken files left out: {len(left_out)}, listed in summary.json")
    if summary["mode"] == "diagnose" and summary["status"] == "finished":
        lines.append(f"Each module's dtypes and range: {short_path(folder.modules_file)}")
        results = folder.diagnosis_file
    lines.append(f"Results: {short_path(results)}")
    if suggest_next and (commands := _next_commands(summary, folder)):
        lines.append("\n  ".join(["Next:", *commands]))
    say("\n".join(lines))


def _table(summary: Mapping[str, Any]) -> Table:
    columns = {}
    if summary["initial_metrics"] and summary["metrics_step"]:
        columns["step 0"] = summary["initial_metrics"]
    columns[f"step {summary['metrics_step'] or 0}"] = summary["metrics"]
    table = Table("metric", *columns, box=box.SIMPLE_HEAD)
    for name in summary["metrics"]:
        values = [column.get(name) for column in columns.values()]
        style = "bold" if name == summary["primary_metric"] else None
        table.add_row(name, *map(_number, values), style=style)
    if summary["mode"] == "train":
        pace = f", {summary['step_seconds'] * 1000:.0f} ms each" if summary["step_seconds"] else ""
        table.caption = f"{summary['steps']} steps{pace}, {summary['skipped_steps']} skipped"
        table.min_width = len(table.caption)
    return table


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4g}"


def _next_commands(summary: Mapping[str, Any], folder: RunFolder) -> list[str]:
    if summary["mode"] != "train":
        return []
    python, path = short_path(Path(sys.executable)), short_path(folder.path)
    run = f"{python} -m amp_zoo"
    commands = [f"{python} -m tensorboard.main --logdir {path}"]
    if summary["status"] == "finished":
        commands.append(f"{run} mode=evaluate checkpoint={path} precision=fp32")
        commands.append(f"{run} mode=predict checkpoint={path} input=YOUR_FILES")
    elif not _is_about_precision(summary):
        commands.append(f"{run} resume={path}")
    elif safer := _SAFER.get(summary["precision"]):
        if summary["precision"] != "half":
            commands.append(f"{run} mode=diagnose checkpoint={path}")
            commands.append(f"{run} resume={path} precision.repair=true")
        if summary["steps"] == summary["skipped_steps"]:
            commands.append(f"{run} resume={path} precision={safer}")
        elif summary["best"]:  # the last weights may be past saving
            commands.append(
                f"{run} checkpoint={short_path(folder.best_checkpoint)} precision={safer}"
            )
    return commands


def _is_about_precision(summary: Mapping[str, Any]) -> bool:
    """Return whether the run failed for a cause that another precision may cure."""
    failure = summary["failure"]
    return bool(failure) and ("loss_terms" in failure or summary["precision"] == "half")
