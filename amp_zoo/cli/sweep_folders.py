"""Choose the folder of each job in a sweep, such that no finished run is trained again."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amp_zoo.cli.compose import Job
from amp_zoo.cli.jobs import run_name
from amp_zoo.cli.plan import Plan
from amp_zoo.errors import UserError
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from amp_zoo.settings.trees import changed_keys, flatten

_LONGEST_NAME = 200  # a file system's limit is 255 bytes
_DEFAULTS = flatten(RunConfig(task={}).to_dict())


class SweepFolders:
    """Gives a job the folder under `root` that holds its config already, or else a new name.

    A name lists the swept keys, so it changes when the sweep is widened by a key. The config
    does not. It gets a hash of the config as well if it may not be unique.
    """

    def __init__(self, root: Path, plan: Plan, jobs: Sequence[Job]) -> None:
        self.root, self.swept_keys, self.is_search = root, plan.swept_keys, plan.is_search
        self.existing: dict[Path, dict[str, Any]] = {}
        for file in sorted(root.glob("*/config.yaml")):
            with contextlib.suppress(UserError):  # not a run's; a job that needs it will say so
                self.existing[file.parent] = RunFolder(file.parent).read_config()
        names = {_fingerprint(job.config): run_name(job.config, self.swept_keys) for job in jobs}
        self.name_counts = collections.Counter(names.values())

    def choose(self, config: RunConfig) -> Path:
        name = run_name(config, self.swept_keys)
        is_too_long = len(name.encode()) > _LONGEST_NAME
        if self.is_search or self.name_counts[name] > 1 or is_too_long:
            start = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
            name = f"{start}-{_fingerprint(config)}"
        values = config.to_dict()
        holding = (path for path, stored in self.existing.items() if self._is_same(stored, values))
        return next(holding, self.root / name)

    def _is_same(self, stored: dict[str, Any], values: dict[str, Any]) -> bool:
        if changed_keys(stored, values):
            return False
        # A run that predates a swept key would pass for each of its values. It had the default.
        before, after = _DEFAULTS | flatten(stored), flatten(values)
        return all(before.get(key) == after.get(key) for key in self.swept_keys)


def _fingerprint(config: RunConfig) -> str:
    return hashlib.sha256(json.dumps(config.to_dict(), sort_keys=True).encode()).hexdigest()[:6]
