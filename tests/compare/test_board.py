"""What TensorBoard shows at the address that a comparison prints, by TensorBoard's own readers."""

import html
import re
import shlex
import urllib.parse
from collections import defaultdict
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

from amp_zoo.compare.__main__ import main
from tests.compare.test_compare import write_run

DIFFERENCE = "Difference from fp32/flow: epe"
GAPS = {"fp32": 0.0, "amp": 2**-7, "amp_bf16": 0.5}


def write_sweep(name="flow-{precision}-seed{seed}"):
    for number, (precision, gap) in enumerate(GAPS.items()):
        for seed in (0, 1):
            folder = name.format(precision=precision, seed=seed, number=2 * number + seed)
            with SummaryWriter(write_run(precision, seed, 1 + gap, folder).path) as writer:
                writer.add_scalar("metrics/epe", 9 + seed, 0)
                writer.add_scalar("metrics/epe", 1 + gap, 100)
                writer.add_scalar("gap", gap, 0)  # tells the test which precision a curve is of


def opened(capsys, *arguments):
    """Compare, and return the runs in the printed command's folder, and the address's query."""
    assert main(["runs", *arguments]) == 0
    command, address = map(shlex.split, capsys.readouterr().out.splitlines()[-2:])
    board = EventMultiplexer().AddRunsFromDirectory(command[command.index("--logdir") + 1]).Reload()
    url = urllib.parse.urlsplit(address[-1])
    assert str(url.port) == command[command.index("--port") + 1]
    return board, dict(urllib.parse.parse_qsl(url.query))


def curves(board, tag):
    names = [name for name, tags in board.Runs().items() if tag in tags["scalars"]]
    return {name: [(x.step, x.value) for x in board.Scalars(name, tag)] for name in names}


def verdict(board):
    (event,) = board.Tensors("comparison", "Verdict")
    return markdown_to_safe_html(event.tensor_proto.string_val[0])


@pytest.mark.parametrize(
    ("name", "out"),
    [("flow-{precision}-seed{seed}", "runs"), ("amp/{number}", "runs"), ("a+b ({number})", "out")],
)
def test_each_precision_has_one_colour_and_each_seed_its_difference(name, out, capsys):
    write_sweep(name)
    board, query = opened(capsys, "--out", out)
    assert query["smoothing"] == "0"
    assert len(curves(board, "metrics/epe")) == 6
    differences = curves(board, DIFFERENCE)
    edges = [value for x, curve in differences.items() if "margin" in x for _, value in curve]
    assert sorted(edges) == pytest.approx([-0.05, -0.05, 0.05, 0.05])
    seeds = sorted(curve for x, curve in differences.items() if "margin" not in x)
    assert seeds == [[(0, 0), (100, GAPS[x])] for x in ("amp", "amp", "amp_bf16", "amp_bf16")]

    gaps_by_colour = defaultdict(set)
    for run, curve in (differences | curves(board, "gap")).items():
        colour = re.search(query["runColorGroup"].removeprefix("regex:"), run).groups()
        gaps_by_colour[colour].add("margin" if "margin" in run else curve[-1][1])
    expected = [{"margin"}, *({gap} for gap in GAPS.values())]
    assert sorted(gaps_by_colour.values(), key=str) == sorted(expected, key=str)


def test_a_new_comparison_replaces_the_last_and_nothing_else(capsys):
    write_sweep()
    board, _ = opened(capsys, "--out", "runs")
    assert "<td>worse</td>" in verdict(board)
    Path("runs/comparison/margin/mine.txt").touch()
    board, _ = opened(capsys, "--out", "runs", "--margin", "1")
    assert "worse" not in verdict(board) + str(board.Runs())
    assert [len(curve) for curve in curves(board, DIFFERENCE).values()] == [2] * 6
    assert Path("runs/comparison/margin/mine.txt").exists()


def test_names_stay_text_and_a_ranking_keeps_a_colour_for_each_run(capsys):
    name = "![a](http://b) <em>c</em> | `d` *e* _f_ &amp; \\\n\n# g"
    for seed in (0, 1):
        write_run("amp", seed, 1.0, task=name, status="failed", failure={"message": name})
    board, query = opened(capsys, "--out", "runs")
    assert "runColorGroup" not in query
    page = verdict(board)
    assert f"{name} settings" in map(html.unescape, re.findall("<th>([^<]*)</th>", page))
    assert f"amp-0 has no score. {name}" in map(html.unescape, re.findall("<p>([^<]*)</p>", page))
