"""One precision against fp32: the verdict, and the costs beside it."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from amp_zoo.compare.control import CONTROL, AgainstControl
from amp_zoo.compare.pairing import Arm, Group, explain_missing_baseline, pair_by_seed
from amp_zoo.compare.runs import Run
from amp_zoo.compare.verdict import SEEDS_FOR_A_SPREAD, Judgement, Margin, judge
from amp_zoo.errors import first_few


@dataclasses.dataclass(frozen=True)
class Side:
    """What the runs of one precision scored and cost, on average. The steps are totals."""

    runs: list[str]
    score: float | None
    steps: int
    skipped_steps: int
    step_seconds: float | None
    activation_bytes: float | None
    peak_memory_bytes: float | None
    emulated: bool

    @classmethod
    def of(cls, runs: Sequence[Run]) -> Self:
        summaries = [run.summary for run in runs]
        return cls(
            runs=[run.name for run in runs],
            score=mean(run.score for run in runs if run.summary.status == "finished"),
            steps=sum(x.steps for x in summaries),
            skipped_steps=sum(x.skipped_steps for x in summaries),
            step_seconds=mean(x.step_seconds for x in summaries),
            activation_bytes=mean(x.activation_bytes for x in summaries),
            peak_memory_bytes=mean(x.peak_memory_bytes for x in summaries),
            emulated=any(x.backend == "emulated" for x in summaries),
        )


@dataclasses.dataclass(frozen=True)
class Comparison:
    """An entry of `comparisons` in `comparison.json`. Differences are in the units of `metric`."""

    task: str
    precision: str
    settings: dict[str, Any]  # what sets it apart from other comparisons of the same two
    metric: str | None
    higher_is_better: bool
    seeds: list[int]  # those that both precisions ran
    differences: list[float]  # for each seed, the precision's score minus fp32's
    difference: float | None  # their mean
    interval: tuple[float, float] | None  # 90%, of that mean; it takes two pairs
    margin: float | None  # the smallest difference that matters
    verdict: str  # equivalent, worse, better, inconclusive or failed
    seeds_needed: int | None  # the total at which this mean and spread would decide
    too_few_seeds: bool  # to estimate the spread, and so to say what more would show
    speed_up: float | None  # fp32's step time over the precision's
    candidate: Side
    fp32: Side
    notes: list[str]
    control: AgainstControl | None = None  # only if the sweep has fp32_nudged

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip(self.seeds, self.differences, strict=True))


def compare_group(
    group: Group, groups: Sequence[Group], margins: Mapping[str | None, Margin]
) -> list[Comparison]:
    """Judge each of a group's precisions against fp32, and against the control if it has one."""
    comparisons = [_compare(arm, group, groups, margins) for arm in group.arms]
    control = next((x for x in comparisons if x.precision == CONTROL), None)
    return [_beside(control, x) if control else x for x in comparisons]


def _beside(control: Comparison, comparison: Comparison) -> Comparison:
    """Add what the control says of a comparison."""
    found, notes = None, []
    if comparison.precision == CONTROL:
        notes = ["This is the control. Its gap from fp32 is what one rounding error does."]
    elif comparison.verdict != "failed":
        found = AgainstControl.of(comparison.by_seed, control.by_seed)
        notes = found.notes() if found else ["It shares too few seeds with the control."]
    return dataclasses.replace(comparison, control=found, notes=comparison.notes + notes)


def _compare(
    arm: Arm, group: Group, groups: Sequence[Group], margins: Mapping[str | None, Margin]
) -> Comparison:
    """Judge one precision against its group's fp32 runs. `margins` is by task, or None for all."""
    pairs, notes = pair_by_seed(arm, group.baseline)
    if not group.baseline:
        notes.append(explain_missing_baseline(group, groups))
    ours, theirs = zip(*pairs, strict=True) if pairs else (arm.runs, group.baseline)
    candidate, fp32 = Side.of(ours), Side.of(theirs)
    scored = max(group.runs, key=lambda run: run.summary.primary_metric is not None).summary
    rule = margins.get(group.task) or margins.get(None) or Margin.default(scored.primary_metric)
    margin = rule.at(fp32.score)
    differences = [(run.score or 0.0) - (twin.score or 0.0) for run, twin in pairs]

    judgement = Judgement("inconclusive")
    if pairs and margin is not None:
        judgement = judge(differences, margin, scored.higher_is_better)
        notes += _cautions(judgement, theirs, margin) + _unequal_lengths(pairs)
    too_few_seeds = judgement.verdict == "inconclusive" and 0 < len(pairs) < SEEDS_FOR_A_SPREAD
    if failed := [run for run in (*arm.runs, *group.baseline) if run.failure]:
        judgement = dataclasses.replace(judgement, verdict="failed", seeds_needed=None)
        notes = [f"{run.name} failed. {run.failure}" for run in failed]
    elif judgement.verdict == "equivalent" and any(map(_mostly_skipped, ours)):
        judgement = dataclasses.replace(judgement, verdict="inconclusive")
        notes.append("A run skipped most of its steps, so equal scores prove nothing.")
    elif judgement.verdict in ("equivalent", "better") and any(map(_was_cut_off, arm.runs)):
        judgement = dataclasses.replace(judgement, verdict="inconclusive")
        notes.append("A run did not finish, and may have been the one that goes wrong.")
    return Comparison(
        task=group.task,
        precision=arm.precision,
        settings=group.settings | arm.options,
        metric=scored.primary_metric,
        higher_is_better=scored.higher_is_better,
        seeds=[run.summary.seed for run, _ in pairs],
        differences=differences,
        margin=margin,
        too_few_seeds=too_few_seeds and not failed,
        speed_up=_speed_up(pairs, candidate, fp32),
        candidate=candidate,
        fp32=fp32,
        notes=notes,
        **vars(judgement),
    )


def _was_cut_off(run: Run) -> bool:
    return run.summary.status != "finished"


def _cautions(judgement: Judgement, baseline: Sequence[Run], margin: float) -> list[str]:
    """Return notes on a verdict that says less than it seems to."""
    if judgement.verdict == "inconclusive" and judgement.interval:
        if len(baseline) < SEEDS_FOR_A_SPREAD:
            return [f"Two are too few seeds to tell. Run at least {SEEDS_FOR_A_SPREAD}."]
        if judgement.seeds_needed is None:
            return ["The mean difference is so near the margin that more seeds may not settle it."]
    summary = baseline[0].summary
    before = mean(x.summary.initial_metrics.get(summary.primary_metric or "") for x in baseline)
    after = mean(run.score for run in baseline)
    if judgement.verdict == "equivalent" and before is not None and after is not None:
        gain = after - before if summary.higher_is_better else before - after
        if gain < margin:
            return ["fp32 itself gained less than the margin, so this says little. Train longer."]
    return []


def _unequal_lengths(pairs: Sequence[tuple[Run, Run]]) -> list[str]:
    """Name the pairs that patience ended apart. Leaving them out would keep those that agree."""
    lengths = [
        f"seed {run.summary.seed}: {run.summary.steps} against fp32's {twin.summary.steps}"
        for run, twin in pairs
        if run.summary.steps != twin.summary.steps
    ]
    note = (
        f"trainer.patience ended runs after different numbers of steps ({first_few(lengths)}). "
        "Each is scored by its best until then, so the difference includes the effect of that."
    )
    return [note] if lengths else []


def _mostly_skipped(run: Run) -> bool:
    return 2 * run.summary.skipped_steps > run.summary.steps


def _speed_up(pairs: Sequence[tuple[Run, Run]], candidate: Side, fp32: Side) -> float | None:
    """Return fp32's step time over the precision's. None if emulated, or on other hardware."""
    machines = [(x.summary.hardware | {"device": None}) for pair in pairs for x in pair]
    if candidate.emulated or not machines or any(x != machines[0] for x in machines):
        return None
    if not (fp32.step_seconds and candidate.step_seconds):
        return None
    return fp32.step_seconds / candidate.step_seconds


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
