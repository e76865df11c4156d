import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import amp_zoo
from amp_zoo.compare.__main__ import main
from amp_zoo.compare.events import read_events
from amp_zoo.runs.config import RunConfig
from amp_zoo.runs.folder import RunFolder
from tests.helpers import read_board


def write_run(precision, seed, score, name=None, config=None, **fields):
    folder = RunFolder(Path("runs", name or f"{precision}-{seed}"))
    values = {"task": {"name": "flow"}, "seed": seed, "precision": {"name": precision}}
    folder.write_config(RunConfig.model_validate(values | (config or {})))
    summary = {"task": "flow", "precision": precision, "seed": seed, "status": "finished"}
    summary |= {"steps": 100, "primary_metric": "epe", "metrics": {"epe": score}}
    summary |= {"initial_metrics": {"epe": 9.0}, "step_seconds": 0.2, "backend": "native"}
    folder.write_summary(summary | fields)
    return folder


def write_pairs(scores=(1.0, 1.01, 0.99), **fields):
    for seed, score in enumerate(scores):
        write_run("fp32", seed, 1.0)
        write_run("amp", seed, score, **fields)


def compare(*arguments, code=0):
    assert main(["runs", "--out", "out", *arguments]) == code
    return json.loads(Path("out/comparison.json").read_text())["comparisons"]


@pytest.mark.parametrize(
    ("scores", "verdict", "code"),
    [
        ((1.0, 1.01, 0.99), "equivalent", 0),
        ((0.8, 0.81, 0.79), "better", 0),
        ((1.2, 1.21, 1.19), "worse", 1),
        ((0.9, 1.0, 1.1), "inconclusive", 1),
        ((1.0,), "inconclusive", 1),
        ((1.0, 1.0, float("nan")), "failed", 1),
    ],
)
def test_verdicts_and_the_check(scores, verdict, code, capsys):
    write_pairs(scores)
    (found,) = compare("--check", code=code)
    assert (found["task"], found["precision"], found["verdict"]) == ("flow", "amp", verdict)
    assert found["margin"] == pytest.approx(0.05)
    assert verdict in capsys.readouterr().out


def test_runs_that_patience_ended_apart_pair_if_their_batches_agree_that_far():
    patient = {"trainer": {"patience": 2}}
    for seed, (steps, batches) in enumerate([(100, "b"), (50, "a"), (50, "other")]):
        hashes = {"batches_sha256": "b", "batches_sha256_at": {"50": "a", "100": "b"}}
        write_run("fp32", seed, 1.0, config=patient, **hashes)
        write_run("amp", seed, 1.0, config=patient, steps=steps, batches_sha256=batches)
    (found,) = compare()
    assert found["seeds"] == [0, 1]
    assert "Seed 2 is left out: the training data differs" in found["notes"][0]
    assert "numbers of steps (seed 1: 50 against fp32's 100)" in found["notes"][1]


@pytest.mark.parametrize(("patience", "scores"), [(None, [2.0, 3.0]), (2, [0.5, 1.0])])
def test_with_patience_runs_are_ranked_by_the_best_weights(patience, scores, capsys):
    for seed, (last, best) in enumerate([(2.0, 1.0), (3.0, 0.5)]):
        config = {"trainer": {"patience": patience}}
        write_run("amp", seed, last, config=config, best={"step": 5, "value": best})
    compare()
    (ranking,) = json.loads(Path("out/comparison.json").read_text())["rankings"]
    assert [entry["score"] for entry in ranking["entries"]] == scores
    assert ("amp-1/checkpoints/best.pt" if patience else "amp-0\n") in capsys.readouterr().out


def test_the_check_fails_when_nothing_is_compared():
    write_run("fp32", 0, 1.0)
    assert compare("--check", code=1) == []


@pytest.mark.parametrize("precision", ["amp", "fp32"])
def test_one_failed_run_outweighs_the_others(precision):
    write_pairs()
    write_run(precision, 3, 1.0, status="failed", failure={"step": 4, "message": "No gradient."})
    (found,) = compare()
    assert (found["verdict"], found["notes"]) == ("failed", [f"{precision}-3 failed. No gradient."])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"batches_sha256": "other"}, "training data differs"),
        ({"initial_weights_sha256": "other"}, "starting weights differ"),
        ({"hardware": {"device": "cuda:0"}}, "devices differ"),
        ({"status": "interrupted"}, "amp-0 is interrupted"),
        ({"config_changes": [{"step": 5, "key": "precision.name"}]}, "changed its precision"),
        ({"config_changes": [{"step": 5, "key": "task.lr"}]}, "task.lr changed on resume"),
    ],
)
def test_runs_that_differ_in_more_than_precision_do_not_pair(fields, reason):
    write_pairs(**fields)
    (found,) = compare()
    assert (found["seeds"], found["verdict"]) == ([], "inconclusive")
    assert reason in found["notes"][0]


def test_another_config_is_named_and_one_without_effect_is_not():
    write_pairs(config={"trainer": {"workers": 3, "shadow_every": 5}})
    write_run("amp", 0, 1.0, name="larger", config={"trainer": {"batch_size": 64}})
    paired, alone = compare()
    assert (paired["verdict"], paired["settings"]) == ("equivalent", {"trainer.batch_size": 8})
    assert "trainer.batch_size is 8, not 64" in alone["notes"][0]


def test_precision_keys_form_rows_that_share_the_baseline():
    write_pairs()
    for seed in range(3):
        kept = {"precision": {"name": "amp", "keep_fp32": ["head"]}}
        write_run("amp", seed, 2.0, name=f"kept-{seed}", config=kept)
    assert [(x["settings"], x["verdict"]) for x in compare()] == [
        ({"precision.keep_fp32": []}, "equivalent"),
        ({"precision.keep_fp32": ["head"]}, "worse"),
    ]


def test_a_repeated_seed_counts_once_and_a_killed_run_not_at_all():
    write_pairs((1.0,))
    write_run("amp", 0, 1.0, name="copy")
    write_run("fp32", 1, 1.0)
    killed = write_run("amp", 1, 1.0)
    killed.summary_file.rename(killed.log_file)
    (found,) = compare()
    assert (found["seeds"], found["verdict"], len(found["notes"])) == ([0], "inconclusive", 2)


def test_equal_scores_of_runs_that_did_not_train_are_not_trusted():
    write_pairs(skipped_steps=90)
    assert compare()[0]["verdict"] == "inconclusive"
    write_pairs()
    for seed in range(3):
        write_run("fp32", seed, 1.0, initial_metrics={"epe": 1.01})
    assert "Train longer" in compare()[0]["notes"][0]


def test_only_native_time_is_a_speed_up(capsys):
    write_pairs(step_seconds=0.1, backend="emulated")
    assert compare()[0]["speed_up"] is None
    assert "×" not in capsys.readouterr().out + Path("out/report.html").read_text()
    write_pairs(step_seconds=0.1)
    assert compare()[0]["speed_up"] == pytest.approx(2)
    write_pairs(step_seconds=0.1, hardware={"name": "another machine"})
    assert compare()[0]["speed_up"] is None


def test_a_margin_can_be_given():
    write_pairs((1.2, 1.21, 1.19))
    assert compare("--margin", "0.01", "--margin", "flow=30%")[0]["verdict"] == "equivalent"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Did you mean"),
        (["runs/amp-0/summary.json"], "holds no run"),
        (["runs", "--margin", "flw=1"], "Did you mean 'flow'"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys):
    write_pairs()
    assert main([*arguments, "--out", "out"]) == 2
    assert message in capsys.readouterr().err


def test_a_damaged_summary_is_named(capsys):
    write_pairs(steps="many")
    assert main(["runs", "--out", "out"]) == 2
    assert "amp-0/summary.json: steps" in capsys.readouterr().err


def test_names_stay_text():
    name = "<script>alert('$x^$')"
    for precision in ("fp32", "amp"):
        metrics = {"epe": 1.0, f"iou_{name}": 0.5}
        config = {"task": {"name": name, "classes": [name]}}
        folder = write_run(precision, 0, 1, name + precision, config, task=name, metrics=metrics)
        with SummaryWriter(str(folder.path)) as writer:
            writer.add_scalar(f"loss/{name}", 1.0, 1)
            writer.add_image(f'"{name}/sample_0', torch.rand(3, 4, 4), 1)
    compare()
    page, tags, texts = Path("out/report.html").read_text(), [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    assert "script" not in tags
    assert {f"{name}amp", f"iou_{name}", name} <= set(texts)
    charts = [base64.b64decode(x) for x in re.findall(r"svg\+xml;base64,([^\"]+)", page)]
    assert f"loss/{name}" in ElementTree.fromstring(charts[-1]).itertext()


def test_events_are_read_as_tensorboard_reads_them_also_after_a_resume_or_a_kill():
    for suffix, start, stop in ((".a", None, 9), (".b", 4, 6)):
        with SummaryWriter("run", purge_step=start, filename_suffix=suffix) as writer:
            for step in range(start or 0, stop):
                writer.add_scalar("x", step + stop, step)
    expected = {event.step: event.value for event in read_board("run").Scalars("x")}
    assert read_events(Path("run")).curves == {"x": expected} != {"x": {}}
    (last,) = Path("run").glob("*.b")
    last.write_bytes(last.read_bytes()[:-9])
    assert list(read_events(Path("run")).curves["x"]) == [0, 1, 2, 3, 4]


class FarFromZero(amp_zoo.Task):
    """Its inputs differ by less than bf16 can tell, though nothing is ever NaN."""

    primary_metric = "error"

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def train_data(self, stage):
        return torch.linspace(-1, 1, 16)[:, None]

    def validation_data(self):
        return self.train_data("")

    def optimizers(self, stage):
        return {"net": torch.optim.SGD(self.parameters(), lr=0.3)}

    def forward(self, x):
        return self.net(torch.nn.functional.linear(x + 1000, torch.ones(1, 1)) - 1000)

    def losses(self, x, progress):
        return {"fit": (self(x) - x).square().mean()}

    def measure(self, x, outputs):
        return {"error": 1 + (outputs - x).abs().mean()}


def test_a_precision_that_silently_harms_a_task_is_worse():
    for precision in ("fp32", "amp_bf16"):
        for seed in range(3):
            torch.manual_seed(seed)
            options = {"precision": precision, "seed": seed, "device": "cpu", "steps": 30}
            amp_zoo.Trainer(FarFromZero(), f"runs/{precision}-{seed}", **options).fit()
    assert compare("--check", code=1)[0]["verdict"] == "worse"


def test_it_runs_without_torch():
    write_pairs()
    script = "import sys, amp_zoo.compare.__main__ as m; m.main(['runs']); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert Path("outputs/comparison/report.html").exists()


def test_a_killed_run_does_not_pass_the_check():
    write_pairs()
    killed = write_run("amp", 3, 1.0)
    killed.summary_file.rename(killed.log_file)
    assert [x["verdict"] for x in compare("--check", code=1)] == ["inconclusive"]


def test_two_seeds_are_too_few_to_say_how_many_would_settle_it(capsys):
    write_pairs((0.6, 1.5))
    assert compare()[0]["too_few_seeds"]
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert "inconclusive (too few seeds)" in text and "settle" not in text


def test_each_column_holds_what_its_heading_says():
    write_pairs((1.2, 1.21, 1.19), step_seconds=0.1, activation_bytes=2**20)
    compare()
    page, cells = Path("out/report.html").read_text(), {}
    assert "<th></th>" not in page
    for table in re.findall(r"<table.*?</table>", page, re.DOTALL)[:2]:
        headings = re.findall(r"<th>(.*?)</th>", table)
        cells |= dict(zip(headings, re.findall(r"<td.*?>(.*?)</td>", table), strict=True))
    expected = {"metric": "epe", "score": "1.2", "fp32 score": "1", "activations": "1.0 MiB"}
    expected |= {"step time": "100 ms", "fp32 step time": "200 ms", "speed-up": "2.00×"}
    assert {name: cells[name] for name in expected} == expected


@pytest.mark.parametrize(("higher_is_better", "order"), [(False, [2, 1]), (True, [1, 2])])
def test_one_precision_is_ranked_by_the_mean_over_seeds(higher_is_better, order, capsys):
    nan = float("nan")
    for size, scores in {1: (1.0, 4.0), 2: (2.0, 2.2), 3: (2.3, nan), 4: (nan, nan)}.items():
        for seed, score in enumerate(scores):
            config = {"trainer": {"batch_size": size}}
            write_run(
                "amp", seed, score, f"{size}-{seed}", config, higher_is_better=higher_is_better
            )
    assert compare("--check", code=1) == []
    (ranking,) = json.loads(Path("out/comparison.json").read_text())["rankings"]
    entries = ranking["entries"]
    assert [x["settings"]["trainer.batch_size"] for x in entries] == [*order, 3, 4]
    assert [x["rank"] for x in entries] == [1, 2, 3, None]
    assert ranking["best_run"] == ("1-1" if higher_is_better else "2-0")
    output = capsys.readouterr().out
    assert f"Best: trainer.batch_size={order[0]}" in output
    assert "3-1 has no score" in output and "may be chance" in output


def test_a_key_that_is_null_pairs_with_runs_that_predate_it():
    write_pairs(config={"data": {"new_key": None}})
    assert [x["verdict"] for x in compare()] == ["equivalent"]


def test_a_report_replaces_its_own_files_and_no_others(capsys):
    write_pairs()
    assert compare() == compare()
    Path("out/report.html").write_text("<h1>Mine</h1>")
    assert main(["runs", "--out", "out"]) == 2
    assert Path("out/report.html").read_text() == "<h1>Mine</h1>"
