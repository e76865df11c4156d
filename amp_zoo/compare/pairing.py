"""Sort runs into groups that differ in seed and precision alone, and pair them by seed."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from amp_zoo.compare.runs import Run
from amp_zoo.errors import first_few
from amp_zoo.settings.trees import KEY_LISTS

BASELINE = "fp32"
_WITHOUT_EFFECT = {
    "device",  # the summary says which one was really used
    *(f"trainer.{key}" for key in ("workers", "checkpoint_every", "eval_every", "log_every")),
    "trainer.shadow_every",
    *("logger.name", "logger.project"),
    *KEY_LISTS,  # the keys that they name differ too
}


@dataclasses.dataclass(frozen=True)
class Arm:
    """The runs of one precision, with one choice of the `precision.` keys."""

    precision: str
    options: dict[str, Any]  # those keys in which it differs from another arm of its precision
    runs: list[Run]

    @property
    def label(self) -> str:
        return f"{self.precision} {spell(self.options)}".rstrip()


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs of one task and config: fp32's, and an arm for each other precision."""

    task: str
    settings: dict[str, Any]  # the keys in which it differs from another group of its task
    baseline: list[Run]
    arms: list[Arm]

    @property
    def runs(self) -> list[Run]:
        return [*self.baseline, *(run for arm in self.arms for run in arm.runs)]

    @property
    def shared_settings(self) -> dict[str, Any]:
        return _settings(self.runs[0])

    @property
    def label(self) -> str:
        return f"{self.task} {spell(self.settings)}".rstrip()


def spell(settings: Mapping[str, Any], count: int = 3) -> str:
    """Write the first few settings as `key=value`, for a label."""
    # A recipe or layout stands for all the keys that it sets.
    names = {key: settings[key] for key in ("experiment", "data.name") if key in settings}
    words = [f"{key}={value}" for key, value in (names | dict(settings)).items()]
    return first_few(words, count)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Sort runs into groups by task and config, and each group into arms by precision."""
    groups = []
    for same_task in _partition(runs, lambda run: run.summary.task):
        for members, settings in _split_by(same_task, _settings):
            baseline, arms = [], []
            for same in _partition(members, lambda run: run.summary.precision):
                if (precision := same[0].summary.precision) == BASELINE:
                    baseline = same
                else:
                    arms += [Arm(precision, keys, x) for x, keys in _split_by(same, _options)]
            groups.append(Group(members[0].summary.task, settings, baseline, arms))
    return groups


def split_by_config(runs: Sequence[Run]) -> list[tuple[list[Run], dict[str, Any]]]:
    """Gather the runs that differ in seed alone, and give each set the keys that set it apart."""
    return _split_by(runs, lambda run: _options(run) | _settings(run))


def pair_by_seed(arm: Arm, baseline: Sequence[Run]) -> tuple[list[tuple[Run, Run]], list[str]]:
    """Return pairs (a run of the arm, its fp32 twin), and why each other run has none."""
    pairs: dict[int, tuple[Run, Run]] = {}
    notes = []
    for run in sorted(arm.runs, key=lambda run: run.summary.seed):
        seed = run.summary.seed
        twins = [x for x in baseline if x.summary.seed == seed]
        obstacles = [_obstacle(run, twin) for twin in twins]
        if seed in pairs:
            notes.append(f"{run.path} repeats seed {seed}, and is left out.")
        elif None in obstacles:
            pairs[seed] = run, twins[obstacles.index(None)]
        elif obstacles:
            notes.append(f"Seed {seed} is left out: {obstacles[0]}.")
        elif baseline:
            notes.append(f"Seed {seed} is left out: it has no fp32 run.")
    return list(pairs.values()), notes


def explain_missing_baseline(group: Group, groups: Sequence[Group]) -> str:
    """Say how the nearest fp32 run's config differs from that of a group which has none."""
    own = group.shared_settings
    others = [x.shared_settings for x in groups if x.task == group.task and x.baseline]
    if not others:
        return "There is no fp32 run to compare with."
    nearest = min(others, key=lambda other: len(_varying([own, other])))
    gaps = [f"{key} is {nearest.get(key)}, not {own.get(key)}" for key in _varying([own, nearest])]
    return f"The nearest fp32 run has another config: there, {first_few(gaps, 3)}."


def _obstacle(run: Run, twin: Run) -> str | None:
    """Return why two runs of one seed cannot be paired, or None if they can."""
    for member in (run, twin):
        if member.summary.status != "finished":
            return f"{member.name} is {member.summary.status}"
        if member.score is None:
            return f"{member.name} has no score"
    ours, theirs = run.summary, twin.summary
    if changes := [x for x in _changes(run) + _changes(twin) if x["key"] == "precision.name"]:
        return f"a run changed its precision at step {changes[0]['step']}"
    if _changes(run) != _changes(twin):
        keys = sorted({change["key"] for change in _changes(run) + _changes(twin)})
        return f"{first_few(keys)} changed on resume, and not alike in both runs"
    if ours.initial_weights_sha256 != theirs.initial_weights_sha256:
        loaded = f" ({ours.pretrained} against {theirs.pretrained})"
        return "the starting weights differ" + (
            loaded if ours.pretrained != theirs.pretrained else ""
        )
    shorter, longer = sorted((ours, theirs), key=lambda summary: summary.steps)
    # Patience may end one run first. Up to there, both must have had the same batches.
    so_far = longer.batches_sha256_at.get(str(shorter.steps), longer.batches_sha256)
    if shorter.batches_sha256 != so_far:
        if shorter.steps != longer.steps and not longer.batches_sha256_at:
            return f"one run ended after {shorter.steps} steps, and the other after {longer.steps}"
        return "the training data differs (batches_sha256)"
    if _device_type(run) != _device_type(twin):
        return f"the devices differ ({_device_type(run)} against {_device_type(twin)})"
    return None


def _settings(run: Run) -> dict[str, Any]:
    # A key that is null is as good as absent, as it is in the runs from before it existed.
    settings = {key: x for key, x in run.config.items() if _is_setting(key) and x is not None}
    if "trainer.patience" in settings:  # it counts evaluations
        settings["trainer.eval_every"] = run.config["trainer.eval_every"]
    return settings


def _is_setting(key: str) -> bool:
    return key != "seed" and key not in _WITHOUT_EFFECT and not key.startswith("precision.")


def _options(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.config.items() if key.startswith("precision.")}


def _changes(run: Run) -> list[dict[str, Any]]:
    changes = run.summary.config_changes
    return [x for x in changes if _is_setting(x["key"]) or x["key"] == "precision.name"]


def _device_type(run: Run) -> str:
    return str(run.summary.hardware.get("device")).partition(":")[0]


def _split_by(
    runs: Sequence[Run], describe: Callable[[Run], dict[str, Any]]
) -> list[tuple[list[Run], dict[str, Any]]]:
    """Partition by equal descriptions, and give each part the keys that set it apart."""
    parts = _partition(runs, lambda run: json.dumps(describe(run), sort_keys=True, default=str))
    descriptions = [describe(part[0]) for part in parts]
    keys = _varying(descriptions)
    return [
        (part, {key: part[0].config[key] for key in keys if key in part[0].config})
        for part in parts
    ]


def _varying(descriptions: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for description in descriptions for key in description)
    return [key for key in keys if len({repr(x.get(key, ...)) for x in descriptions}) > 1]


def _partition(runs: Iterable[Run], key: Callable[[Run], str]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())
