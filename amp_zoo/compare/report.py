"""`report.html`: one file, with no script and no link to anything outside it."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from amp_zoo.compare import charts, table
from amp_zoo.compare.comparison import Comparison, mean
from amp_zoo.compare.events import Events
from amp_zoo.compare.pairing import BASELINE, Group
from amp_zoo.compare.ranking import Ranking
from amp_zoo.compare.runs import Run

_SAMPLES_SHOWN = 2
_RANKS_WITH_CURVES = 6  # there are as many colours
_RANKS_WITH_IMAGES = 3
# What the built-in tasks' images show, by the first part of their tags.
_IMAGE_TITLES = {
    "flow": "Flow: the prediction, and to its right the truth where there is one",
    "frames": "The first frame and the second",
    "warped": "The first frame, and the second warped onto it by the predicted flow",
    "occlusion": "Pixels taken to be occluded, in white",
    "input_output_target": "Input, prediction and truth, from left to right",
    "error_times_4": "The prediction's error, times 4",
    "found_and_true": "The prediction, and to its right the truth",
    "picture_found_true": "Image, prediction and truth, from left to right",
    "raw_and_rectified": "Pseudo-labels: raw, and to their right rectified",
}


@dataclasses.dataclass(frozen=True)
class Section:
    """The curves, images and tables of some runs that are shown together."""

    title: str
    runs: list[Run]
    config: dict[str, Any]  # what they have in common
    colours: dict[str, str]  # by label
    intervals: bytes | None
    charts: dict[str, dict[str, bytes]]  # by heading and tag
    shown_seed: int
    images: dict[str, dict[str, bytes]]  # by tag and label
    metrics: dict[str, dict[str, float | None]]  # by name and label


def render(
    results: Sequence[tuple[Group, Sequence[Comparison]]],
    rankings: Sequence[Ranking],
    notes: Sequence[str],
) -> str:
    """Return the report's HTML, with a section for each ranking, or else each group of runs."""
    if rankings:
        sections = [_ranking_section(ranking) for ranking in rankings]
    else:
        sections = [_group_section(group, comparisons) for group, comparisons in results]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["image_title"] = _image_title
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        sections=sections,
        comparisons=[comparison for _, comparisons in results for comparison in comparisons],
        section_numbers=[n for n, (_, some) in enumerate(results, 1) for _ in some],
        rankings=rankings,
        notes=notes,
        table=table,
    )


def _image_title(tag: str) -> str:
    kind, _, sample = tag.rpartition("/")
    return f"{_IMAGE_TITLES[kind]} ({sample.replace('_', ' ')})" if kind in _IMAGE_TITLES else tag


def _group_section(group: Group, comparisons: Sequence[Comparison]) -> Section:
    runs = {BASELINE: group.baseline} | {arm.label: arm.runs for arm in group.arms}
    section = _section(group.label, runs, list(runs), group.runs)
    paired = {a.label: x for a, x in zip(group.arms, comparisons, strict=True) if x.seeds}
    intervals = charts.interval_chart(paired, section.colours) if paired else None
    return dataclasses.replace(section, intervals=intervals)


def _ranking_section(ranking: Ranking) -> Section:
    shown = ranking.entries[:_RANKS_WITH_CURVES]
    runs = {f"{number}. {entry.label}": entry.runs for number, entry in enumerate(shown, 1)}
    title = ranking.task if shown == ranking.entries else f"{ranking.task}: the best {len(shown)}"
    every_run = [run for entry in ranking.entries for run in entry.runs]
    return _section(title, runs, list(runs)[:_RANKS_WITH_IMAGES], every_run)


def _section(
    title: str, runs: Mapping[str, Sequence[Run]], with_images: Sequence[str], listed: list[Run]
) -> Section:
    """Build the section for `runs`, which are by label. Its table of runs has those `listed`."""
    runs = {label: members for label, members in runs.items() if members}
    colours = charts.colours(list(runs))
    seed, images = _images({label: runs[label] for label in with_images if label in runs})
    common = {
        key: value
        for key, value in listed[0].config.items()
        if all(run.config.get(key) == value for run in listed)
    }
    curves = _charts(runs, colours)
    return Section(title, listed, common, colours, None, curves, seed, images, _mean_metrics(runs))


def _charts(
    runs: Mapping[str, Sequence[Run]], colours: Mapping[str, str]
) -> dict[str, dict[str, bytes]]:
    events = {label: [run.events for run in members] for label, members in runs.items()}
    tags = dict.fromkeys(tag for seeds in events.values() for x in seeds for tag in x.curves)
    scores = {f"metrics/{x.summary.primary_metric}" for seeds in runs.values() for x in seeds}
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


def _images(runs: Mapping[str, Sequence[Run]]) -> tuple[int, dict[str, dict[str, bytes]]]:
    """Choose a seed that most precisions finished, and return it with its last images."""
    by_seed: dict[int, dict[str, Events]] = {}
    for label, members in runs.items():
        for run in members:
            if run.summary.status == "finished":
                by_seed.setdefault(run.summary.seed, {}).setdefault(label, run.events)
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
