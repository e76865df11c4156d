"""Rank runs by their primary metric, where there are no precisions to compare."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from amp_zoo.compare.comparison import mean
from amp_zoo.compare.pairing import spell, split_by_config
from amp_zoo.compare.runs import Run

_KEYS_IN_A_LABEL = 6


@dataclasses.dataclass(frozen=True)
class Entry:
    """The runs of one config, which differ in their seeds."""

    settings: dict[str, Any]  # the keys that set it apart
    runs: list[Run]
    higher_is_better: bool
    rank: int | None = None  # from 1; None without a score

    @property
    def scores(self) -> dict[int, float]:
        """The score of each run that finished with one, by its place in `runs`."""
        return {
            index: run.score
            for index, run in enumerate(self.runs)
            if run.summary.status == "finished" and run.score is not None
        }

    @property
    def score(self) -> float | None:
        return mean(self.scores.values())

    @property
    def range(self) -> tuple[float, float] | None:
        scores = self.scores.values()
        return (min(scores), max(scores)) if len(scores) > 1 else None

    @property
    def unscored(self) -> list[Run]:
        return [run for index, run in enumerate(self.runs) if index not in self.scores]

    @property
    def best_run(self) -> Run:
        choose = max if self.higher_is_better else min
        return self.runs[choose(self.scores, key=self.scores.__getitem__)]

    @property
    def label(self) -> str:
        rounded = {
            key: float(f"{value:.6g}") if isinstance(value, float) else value
            for key, value in self.settings.items()
        }
        return spell(rounded, _KEYS_IN_A_LABEL)


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The configs of one task that were scored by one metric, best first.

    The best is chosen on the validation data, so its score is optimistic.
    """

    task: str
    metric: str | None
    higher_is_better: bool
    entries: list[Entry]

    @property
    def best(self) -> Entry | None:
        return self.entries[0] if self.entries[0].rank else None

    def notes(self) -> list[str]:
        """Say which runs have no score, and where the order says less than it seems to."""
        notes = [
            f"{run.name} has no score. {run.failure or f'It is {run.summary.status}.'}"
            for entry in self.entries
            for run in entry.unscored
        ]
        if any(key.startswith("data.") for entry in self.entries for key in entry.settings):
            notes.append("These runs differ in their data, so their scores may not be comparable.")
        ranges = [entry.range for entry in self.entries[:2] if entry.range]
        if len(ranges) == 2 and max(low for low, _ in ranges) <= min(high for _, high in ranges):
            notes.append("The seeds of the best two overlap, so their order may be chance.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return an entry of `rankings` in `comparison.json`."""
        entries = [
            {
                "rank": entry.rank,
                "settings": entry.settings,
                "score": entry.score,
                "runs": [run.name for run in entry.runs],
                "unscored": [run.name for run in entry.unscored],
            }
            for entry in self.entries
        ]
        best = self.best.best_run.name if self.best else None
        return vars(self) | {"best_run": best, "entries": entries}


def rank_runs(runs: Sequence[Run]) -> list[Ranking]:
    """Return a ranking for each task and metric. A config's score is the mean over its seeds."""
    # A run that was refused or killed does not know its metric, and goes with its task's others.
    metrics = {x.summary.task: x.summary.primary_metric for x in runs if x.summary.primary_metric}
    sets: dict[tuple[str, str | None], list[Run]] = {}
    for run in runs:
        metric = run.summary.primary_metric or metrics.get(run.summary.task)
        sets.setdefault((run.summary.task, metric), []).append(run)
    return [_rank(task, metric, members) for (task, metric), members in sets.items()]


def _rank(task: str, metric: str | None, runs: Sequence[Run]) -> Ranking:
    higher_is_better = any(run.summary.higher_is_better for run in runs)
    configs = split_by_config(runs)
    if len(configs) == 1:
        configs = [([run], {"seed": run.summary.seed}) for run in runs]
    entries = [Entry(settings, members, higher_is_better) for members, settings in configs]

    def badness(entry: Entry) -> tuple[bool, bool, float]:
        # A config that failed on one seed does not win by the mean of its lucky ones.
        score = entry.score or 0.0
        return entry.score is None, bool(entry.unscored), -score if higher_is_better else score

    ranked = [
        dataclasses.replace(entry, rank=None if entry.score is None else rank)
        for rank, entry in enumerate(sorted(entries, key=badness), 1)
    ]
    return Ranking(task, metric, higher_is_better, ranked)
