"""Choose the folder of each job in a sweep, such that no finished run is trained again."""

import collections
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from amp_zoo.cli.compose import Job
from amp_zoo.cli.jobs import run_name
from amp_zoo.cli.keys import typed_keys
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.settings.trees import changed_keys, flatten

_LONGEST_NAME = 200  # a file system's limit is 255 bytes
# What Hydra's sweepers write into the root, and a mark by which each file is known as theirs.
_HYDRA_FILES = {
    "multirun.yaml": b"\n  runtime:\n    version: ",
    "optimization_results.yaml": b"name: optuna\n",
}


@dataclasses.dataclass(frozen=True)
class SweepFolders:
    """Gives a job the folder under `root` that holds its config already, or else a new name.

    A name lists the swept keys, so it changes when the sweep is widened by a key. The config
    does not.
    """

    root: Path
    swept_keys: list[str]
    existing: dict[Path, dict[str, Any]]  # the config of each run in `root`
    shared_names: set[str] | None  # those that several jobs would have; None if unknown

    @classmethod
    def of(cls, root: Path, plan: Plan, jobs: Sequence[Job]) -> Self:
        swept = {x.key_or_group for x in plan.overrides if x.is_sweep_override()}
        keys = []
        for name in (x.key_or_group for x in plan.overrides if x.key_or_group in swept):
            # A swept dict, as in task.optimizer={lr:0.1},{lr:0.2}, is named by the keys in it.
            typed = [x for job in jobs for x in job.composition.typed if x.key_or_group == name]
            keys += [key for x in typed for key in typed_keys(x)] or [name]
        keys = list(dict.fromkeys(keys))

        existing = {}
        for file in sorted(root.glob("*/config.yaml")):
            with contextlib.suppress(UserError):  # not a run's; a job that needs it will say so
                existing[file.parent] = RunFolder(file.parent).read_config()

        names = {_fingerprint(job.config): run_name(job.config, keys) for job in jobs}
        shared = {name for name, count in collections.Counter(names.values()).items() if count > 1}
        return cls(root, keys, existing, None if plan.is_search else shared)

    def choose(self, config: RunConfig) -> Path:
        name = run_name(config, self.swept_keys)
        is_too_long = len(name.encode()) > _LONGEST_NAME
        if self.shared_names is None or name in self.shared_names or is_too_long:
            start = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
            name = f"{start}-{_fingerprint(config)}"
        values = config.to_dict()
        holding = [path for path, stored in self.existing.items() if self._is_same(stored, values)]
        return holding[0] if holding and self.root / name not in holding else self.root / name

    def _is_same(self, stored: dict[str, Any], values: dict[str, Any]) -> bool:
        if changed_keys(stored, values):
            return False
        # A run that predates a swept key would pass for each of its values. It had the default.
        before, after = _DEFAULTS | flatten(stored), flatten(values)
        return all(before.get(key) == after.get(key) for key in self.swept_keys)


_DEFAULTS = flatten(RunConfig(task={}).to_dict())


def require_no_foreign_hydra_files(root: Path) -> None:
    """Refuse a root in which Hydra would overwrite a file of the user's."""
    for name, mark in _HYDRA_FILES.items():
        path = root / name
        content = path.read_bytes() if path.is_file() else b""
        # A full disk leaves Hydra's own file empty.
        if content and mark not in content:
            raise UserError(f"The sweep could overwrite {path}. Choose another output_dir.")


def _fingerprint(config: RunConfig) -> str:
    return hashlib.sha256(json.dumps(config.to_dict(), sort_keys=True).encode()).hexdigest()[:6]
