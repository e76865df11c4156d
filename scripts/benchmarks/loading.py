"""A worker's CPU time for a full-size batch, in this checkout and in another revision.

It runs from reading the files to handing the batch over, so without `after_transfer`. Timing begins
after the first epoch. The files are so few that the operating system keeps them in memory.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from amp_zoo.errors import UserError
from benchmarks import ROOT
from benchmarks.recipes import NO_CACHE, RECIPES

# What `keep_freed_memory` does for the command line, whose workers inherit it.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Probe:
    """A process that runs `loading_probe.py` on the amp_zoo in `tree`."""

    def __init__(self, stack: contextlib.ExitStack, tree: Path) -> None:
        self.tree = tree
        process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("loading_probe.py")],
            env=os.environ | _KEEP_FREED_MEMORY | {"PYTHONPATH": str(tree)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = stack.enter_context(process)

    def next_batch(self, new_recipe: Sequence[str] | None = None) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(new_recipe), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"Loading failed in {self.tree}. Its traceback is above.")
        cost = json.loads(line)
        if not Path(cost["package"]).is_relative_to(self.tree):
            raise RuntimeError(f"{cost['package']} was imported, and not the one in {self.tree}.")
        return cost


def loading_costs(
    tasks: Sequence[str], rounds: int, against: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the costs of each recipe of these tasks."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trees = {"ours": ROOT}
        if against:
            trees["against"] = export_revision(against, folder / "revision")
        probes = {name: Probe(stack, tree) for name, tree in trees.items()}
        for name, recipe in RECIPES.items():
            if recipe.task not in tasks:
                continue
            overrides = recipe.prepare(folder / name)
            if recipe.has_cache:
                yield f"{name}/cached", compare_probes(probes, overrides, rounds)
                yield f"{name}/uncached", compare_probes(probes, [*overrides, NO_CACHE], rounds)
            else:
                yield name, compare_probes(probes, overrides, rounds)


def compare_probes(
    probes: Mapping[str, Probe], overrides: list[str], rounds: int
) -> dict[str, Any]:
    """Let the probes load a recipe's batches in turns, and return their mean costs."""
    for probe in probes.values():
        probe.next_batch(overrides)
    batches = [{name: x.next_batch() for name, x in probes.items()} for _ in range(rounds)]
    # Batches differ, and it is their mean that decides whether the workers keep up.
    keys = ("seconds", "bytes", "samples")
    means: dict[str, Any] = {
        name: {key: statistics.mean(x[name][key] for x in batches) for key in keys}
        for name in probes
    }
    if "against" in means:
        # By the sample, since a recipe's batch size may differ between revisions.
        per_sample = {name: x["seconds"] / x["samples"] for name, x in means.items()}
        means["ratio"] = per_sample["ours"] / per_sample["against"]
    return means


def export_revision(revision: str, folder: Path) -> Path:
    """Write the package and the configs of a git revision into `folder`."""
    command = ["git", "archive", "--end-of-options", revision, "amp_zoo", "conf"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise UserError(f"--against {revision}: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-f", "-", "-C", folder], input=archive.stdout, check=True)
    return folder
