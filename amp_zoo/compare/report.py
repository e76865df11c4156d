"""`report.html`: one file, with no script and no link to anything outside it."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from amp_zoo.compare import charts, table
from amp_zoo.compare.comparison import Comparison, mean
from amp_zoo.compare.events import Events, read_events
from amp_zoo.compare.pairing import BASELINE, Group
from amp_zoo.compare.runs import Run

_SAMPLES_SHOWN = 2


@dataclasses.dataclass(frozen=True)
class Section:
    group: Group
    comparisons: Sequence[Comparison]
    colours: dict[str, str]  # by label
    intervals: bytes | None
    charts: dict[str, dict[str, bytes]]  # by heading and tag
    shown_seed: int
    images: dict[str, dict[str, bytes]]  # by tag and label
    metrics: dict[str, dict[str, float | None]]  # by name and label


def render(results: Sequence[tuple[Group, Sequence[Comparison]]], notes: Sequence[str]) -> str:
    """Return the report's HTML, with a section for each group of runs."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        sections=[_section(group, comparisons) for group, comparisons in results],
        comparisons=[comparison for _, comparisons in results for comparison in comparisons],
        notes=notes,
        table=table,
    )


def _section(group: Group, comparisons: Sequence[Comparison]) -> Section:
    runs = {BASELINE: group.baseline} | {arm.label: arm.runs for arm in group.arms}
    colours = charts.colours(list(runs))
    runs = {label: members for label, members in runs.items() if members}
    events = {label: [read_events(run.path) for run in members] for label, members in runs.items()}
    paired = {a.label: x for a, x in zip(group.arms, comparisons, strict=True) if x.seeds}
    seed, images = _images(runs, events)
    return Section(
        group,
        comparisons,
        {label: colours[label] for label in runs},
        charts.interval_chart(paired, colours) if paired else None,
        _charts(group, events, colours),
        seed,
        images,
        _mean_metrics(runs),
    )


def _charts(
    group: Group, events: Mapping[str, Sequence[Events]], colours: Mapping[str, str]
) -> dict[str, dict[str, bytes]]:
    tags = dict.fromkeys(tag for seeds in events.values() for x in seeds for tag in x.curves)
    scores = {f"metrics/{run.summary.primary_metric}" for run in group.runs}
    headings = {
        "Learning": [tag for tag in tags if tag in scores]
        + ["loss/total"] * ("loss/total" in tags),
        "Loss terms": [tag for tag in tags if tag.startswith("loss/") and tag != "loss/total"],
        "Loss scale and gradients": [x for x in tags if x.startswith(("amp/", "gradient_norm/"))],
        "Shadow steps": [tag for tag in tags if tag.startswith("shadow/")],
    }

    def chart(tag: str) -> bytes:
        curves = {k: [x.curves[tag] for x in v if x.curves.get(tag)] for k, v in events.items()}
        return charts.curve_chart(tag, {k: v for k, v in curves.items() if v}, colours)

    return {name: {tag: chart(tag) for tag in shown} for name, shown in headings.items() if shown}


def _images(
    runs: Mapping[str, Sequence[Run]], events: Mapping[str, Sequence[Events]]
) -> tuple[int, dict[str, dict[str, bytes]]]:
    """Choose a seed that most precisions finished, and return it with its last images."""
    by_seed: dict[int, dict[str, Events]] = {}
    for label, members in runs.items():
        for run, own in zip(members, events[label], strict=True):
            if run.summary.status == "finished":
                by_seed.setdefault(run.summary.seed, {}).setdefault(label, own)
    if not by_seed:
        return 0, {}
    seed = max(sorted(by_seed), key=lambda seed: len(by_seed[seed]))
    tags = list(dict.fromkeys(tag for x in by_seed[seed].values() for tag in x.images))
    samples = list(dict.fromkeys(tag.rpartition("/")[2] for tag in tags))
    shown = samples[:: max(1, (len(samples) - 1) // (_SAMPLES_SHOWN - 1))]
    images = {
        tag: {label: x.images[tag] for label, x in by_seed[seed].items() if tag in x.images}
        for tag in tags
        if tag.rpartition("/")[2] in shown
    }
    # What is the same in all precisions is an input, and shows nothing of them.
    return seed, {tag: x for tag, x in images.items() if len(set(x.values())) > 1} or images


def _mean_metrics(runs: Mapping[str, Sequence[Run]]) -> dict[str, dict[str, float | None]]:
    finished = {
        label: [run.summary.metrics for run in members if run.summary.status == "finished"]
        for label, members in runs.items()
    }
    names = dict.fromkeys(name for seeds in finished.values() for x in seeds for name in x)
    return {
        name: {label: mean(x.get(name) for x in seeds) for label, seeds in finished.items()}
        for name in names
    }
