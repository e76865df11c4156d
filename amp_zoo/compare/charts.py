"""The report's charts, as SVG. Each is shown as an image, so no label in it can run."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from amp_zoo.compare.comparison import Comparison
from amp_zoo.compare.events import Curve
from amp_zoo.compare.pairing import BASELINE

_MOST_POINTS = 150
_GREY = "#444444"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's


def colours(labels: Sequence[str]) -> dict[str, str]:
    """Choose a colour for each label. fp32's is grey."""
    others = [label for label in labels if label != BASELINE]
    chosen = {label: _COLOURS[i % len(_COLOURS)] for i, label in enumerate(others)}
    return {label: chosen.get(label, _GREY) for label in labels}


def curve_chart(
    tag: str, curves: Mapping[str, Sequence[Curve]], colour: Mapping[str, str]
) -> bytes:
    """Plot each label's mean over its seeds, in a band from the lowest seed to the highest."""
    svg = io.BytesIO()
    with _axes(svg, 3.5, 2.4) as axes:
        for label, seeds in curves.items():
            steps, values = _aligned(seeds)
            marker = "o" if len(steps) <= 12 else None
            axes.plot(
                steps, np.nanmean(values, 0), color=colour[label], marker=marker, ms=3, lw=1.2
            )
            band = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(steps, *band, color=colour[label], alpha=0.15, lw=0)
        if tag == "amp/loss_scale":
            axes.set_yscale("log", base=2)
            axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(title=tag, xlabel="step")
    return svg.getvalue()


def interval_chart(comparisons: Mapping[str, Comparison], colour: Mapping[str, str]) -> bytes:
    """Plot each seed's difference to fp32, their mean with its interval, and the margin."""
    svg = io.BytesIO()
    with _axes(svg, 7, 0.9 + 0.45 * len(comparisons)) as axes:
        for row, (label, x) in enumerate(comparisons.items()):
            if x.margin is not None:
                axes.barh(row, 2 * x.margin, 0.9, -x.margin, color="#e3f1e7")
            axes.plot(x.differences, [row + 0.22] * len(x.seeds), "|", color=colour[label])
            if x.interval:
                axes.plot(x.interval, [row - 0.1] * 2, color=colour[label], lw=2)
            axes.plot(x.difference or 0.0, row - 0.1, "o", color=colour[label])
            better = "higher" if x.higher_is_better else "lower"
            axes.set_xlabel(f"{x.metric} minus fp32's ({better} is better)")
        axes.axvline(0, color=_GREY, lw=0.8)
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(comparisons)), list(comparisons))
        axes.invert_yaxis()
        axes.grid(False)
    return svg.getvalue()


def _aligned(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Return steps (S,) and values (seeds, S), NaN where missing. Long curves are averaged down."""
    steps = sorted({step for curve in curves for step in curve})
    values = np.array([[curve.get(step, np.nan) for step in steps] for curve in curves])
    values[~np.isfinite(values)] = np.nan
    bins = np.array_split(np.arange(len(steps)), min(len(steps), _MOST_POINTS))
    means = np.stack([np.nanmean(values[:, indices], 1) for indices in bins], axis=1)
    return np.array([steps[indices[-1]] for indices in bins]), means


@contextlib.contextmanager
def _axes(svg: io.BytesIO, width: float, height: float) -> Iterator[Axes]:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rc("font", size=8.5)
        mpl.rc("svg", fonttype="none", hashsalt="amp_zoo")  # the browser has more glyphs
        mpl.rc("text", parse_math=False, usetex=False)  # names may hold a $
        warnings.filterwarnings("ignore", "Glyph|All-NaN|Mean of empty")
        figure = Figure((width, height), layout="constrained")
        axes = figure.add_subplot()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8", lw=0.6)
        yield axes
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
