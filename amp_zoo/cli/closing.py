"""The table that ends a run: its results, where they are, and what to run next."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from amp_zoo.cli.arguments import quote
from amp_zoo.cli.compose import Job, import_name
from amp_zoo.compare.viewing import tensorboard_command, tensorboard_url
from amp_zoo.distributed import ranks
from amp_zoo.errors import first_few
from amp_zoo.runs.folder import RunFolder
from amp_zoo.runs.scores import ends_with_best
from amp_zoo.runs.terminal import python_command, say, short_path
from amp_zoo.runs.trust import code_in

_SAFER = {"half": "amp", "amp_naive": "amp", "amp": "amp_bf16", "amp_bf16": "fp32"}


def print_closing(summary: Mapping[str, Any], folder: RunFolder, steps: Sequence[str] = ()) -> None:
    """Print a run's status and metrics, and the lines of `next_steps`."""
    console = Console(markup=False, highlight=False, emoji=False)
    emulated = " (emulated)" if summary["backend"] == "emulated" else ""
    results = folder.predictions if summary["mode"] == "predict" else folder.path
    precision = summary["precision"] + emulated
    if summary["mode"] == "export":
        export = folder.read_config()["export"]
        results, precision = folder.export_file(export["format"]), export["precision"]
    lines = [f"\n{summary['task']} in {precision}: {summary['status']}"]
    if summary["metrics"]:
        with console.capture() as table:
            console.print(_table(summary))
        lines.append(table.get())
    if len(summary["stages"]) > 1 and (metric := summary["primary_metric"]):
        scores = [f"{x['name']} {_number(x['metrics'].get(metric))}" for x in summary["stages"]]
        lines.append(f"{metric} after each stage: {', '.join(scores)}")
    if reason := summary.get("stopped_early"):
        lines.append(f"Stopped early: {reason}")
        if best := summary["best"]:
            lines.append(f"Best: {_number(best['value'])} at step {best['step']}, in best.pt")
    if added := [name for repair in summary.get("repairs", ()) for name in repair["keep_fp32"]]:
        lines.append(f"Repaired by keeping in fp32: {', '.join(added)}")
    if left_out := summary.get("skipped_files"):
        lines.append(f"Broken files left out: {len(left_out)}, listed in summary.json")
    if summary["mode"] == "diagnose" and summary["status"] == "finished":
        lines.append(f"Each module's dtypes and range: {short_path(folder.modules_file)}")
        results = folder.diagnosis_file
    lines.append(f"Results: {short_path(results)}")
    for kind, pattern in {"Movie": "*.mp4", "Table": "*.csv"}.items():
        if summary["mode"] == "predict" and (files := sorted(results.glob(pattern))):
            lines.append(f"{kind}: {first_few([*map(short_path, files)], 3)}")
    say("\n".join([*lines, *steps]))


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


def next_steps(summary: Mapping[str, Any], folder: RunFolder, job: Job) -> list[str]:
    """Return the lines that say what to do after training. Each command works as it is printed."""
    if summary["mode"] != "train":
        return []
    path = short_path(folder.path)
    commands = [tensorboard_command(folder.path)]
    arguments = _arguments_to_reopen(job)
    run = " ".join([python_command(), "-m amp_zoo", *arguments])
    train = run
    if ranks.world_size() > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(ranks.world_size()):
        launcher = f"-m torch.distributed.run --standalone --nproc_per_node {ranks.world_size()}"
        train = " ".join([python_command(), launcher, "-m amp_zoo", *arguments])

    hints = [f"For curves that are not smoothed, open TensorBoard at {tensorboard_url()}"]
    if summary["status"] == "finished":
        if ends_with_best(summary, job.config.trainer.patience):
            path = short_path(folder.best_checkpoint)
        if summary["metrics"]:
            commands.append(f"{run} mode=evaluate checkpoint={path} precision=fp32")
        commands.append(f"{run} mode=export checkpoint={path}")
        if _can_predict(job):
            hints.append("To run it on a video, an image or a folder, use mode=predict input=PATH.")
    elif not _is_about_precision(summary):
        commands.append(f"{train} resume={path}")
    elif safer := _SAFER.get(summary["precision"]):
        from amp_zoo.engine.support.failure import AT_THE_END  # imports torch

        best = short_path(folder.best_checkpoint) if summary["best"] else None
        has_steps_left = AT_THE_END not in summary["failure"]["message"]
        go_on = f"resume={path}" if has_steps_left else f"checkpoint={best or path}"
        if summary["precision"] != "half":
            commands.append(f"{run} mode=diagnose checkpoint={path}")
            commands.append(f"{train} {go_on} precision.repair=true")
        if summary["steps"] == summary["skipped_steps"]:
            commands.append(f"{train} {go_on} precision={safer}")
        elif best:  # the last weights may be past saving
            commands.append(f"{train} checkpoint={best} precision={safer}")
    return ["Next:", *(f"  {command}" for command in commands), *hints]


def _arguments_to_reopen(job: Job) -> list[str]:
    """Return what a later command needs, beside `checkpoint=` or `resume=`, to open the run."""
    files, arguments = job.composition.files, []
    if not files.has_option("task", job.config.task["name"]):  # the primary config has it
        folder = short_path(files.find(files.name)[0].parent)
        arguments.append(f"--config-path {folder} --config-name {shlex.quote(files.name)}")
    if len(folders := files.users_folders) == 1:
        arguments.append(f"--config-dir {short_path(folders[0])}")
    elif folders:
        entries = ",".join(quote(f"file://{folder}") for folder in folders)
        arguments.append(shlex.quote(f"hydra.searchpath=[{entries}]"))
    return arguments + ["trust_code=true"] * bool(code_in(job.config.to_dict()))


def _can_predict(job: Job) -> bool:
    from amp_zoo.engine.task import Task

    return getattr(import_name(job.task_class), "predict", Task.predict) is not Task.predict


def _is_about_precision(summary: Mapping[str, Any]) -> bool:
    """Return whether the run failed for a cause that another precision may cure."""
    failure = summary["failure"]
    return bool(failure) and ("loss_terms" in failure or summary["precision"] == "half")
