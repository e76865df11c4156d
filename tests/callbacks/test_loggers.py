"""A task's own values, metrics.jsonl, and the real wandb and MLflow, which stay on this disk."""

import json
import struct
import sys
from pathlib import Path

import pytest
import torch

import amp_zoo
from amp_zoo.callbacks import trackers
from amp_zoo.engine.support.logged_values import LoggedValues
from tests.engine.toys import Classifier, fit
from tests.helpers import read_board, read_metrics


class Logging(Classifier):
    """Logs 1 and 2 in a step of two micro-batches, and crashes in step `crash_at`."""

    def __init__(self, crash_at=None):
        super().__init__()
        self.crash_at, self.calls = crash_at, 0

    def losses(self, batch, progress):
        if progress.step == self.crash_at:
            raise RuntimeError("crash")
        self.calls += 1
        self.log("call (1 or 2)", torch.tensor(2 - self.calls % 2))
        return super().losses(batch, progress)

    def after_step(self, progress):
        self.log("number", progress.step)


OPTIONS = {"precision": "fp32", "steps": 6, "accumulate": 2, "log_every": 2, "eval_every": 3}


def curve(lines, tag):
    return [(line["step"], line[tag]) for line in lines if tag in line]


def test_a_tasks_values_are_means_over_the_step_and_no_part_of_the_loss():
    summary = fit(Logging(), **OPTIONS)
    assert curve(read_metrics("run"), "task/call (1 or 2)") == [(x, 1.5) for x in (1, 2, 4, 6)]
    assert curve(read_metrics("run"), "task/number") == [(x, x - 1) for x in (1, 2, 4, 6)]
    assert summary["weights_sha256"] == fit(Classifier(), "plain", **OPTIONS)["weights_sha256"]


def test_a_value_that_is_no_scalar_is_named():
    task = Classifier()
    task.after_step = lambda progress: task.log("mask", torch.ones(2))
    assert "'mask' is of shape (2,)" in fit(task, **OPTIONS)["failure"]["message"]


def test_the_file_has_what_tensorboard_has_and_null_for_what_is_not_finite():
    options = OPTIONS | {"precision": {"name": "amp", "initial_scale": 2**19}, "shadow_every": 6}
    fit(Logging(), **options)
    lines, board = read_metrics("run"), read_board("run")
    tags = set(board.Tags()["scalars"]) - {"time/step_seconds"}
    assert {tag for line in lines for tag in line} == {"step", "stage", *tags}
    assert {"shadow/gradient_cosine", "Score/error", "task/number"} < tags
    assert curve(lines, "gradient_norm/model")[0] == (1, None)
    for tag in ("loss/total", "metrics/error"):
        assert curve(lines, tag) == [(x.step, pytest.approx(x.value)) for x in board.Scalars(tag)]


def test_lines_after_the_last_checkpoint_are_not_written_twice():
    fit(Logging(), "whole", **OPTIONS, checkpoint_every=2)
    assert fit(Logging(crash_at=5), **OPTIONS, checkpoint_every=2)["status"] == "failed"
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss/to')
    fit(Logging(), **OPTIONS, checkpoint_every=2)
    assert read_metrics("run") == read_metrics("whole")


def test_no_line_is_lost_if_a_rank_dies_as_its_values_are_gathered(monkeypatch):
    fit(Logging(), "whole", **OPTIONS, checkpoint_every=3)
    task, means = Logging(), LoggedValues.means

    def means_until_step_4(self):
        if task.calls == 8:
            raise RuntimeError("Connection reset by peer")
        return means(self)

    with monkeypatch.context() as patch:
        patch.setattr(LoggedValues, "means", means_until_step_4)
        assert fit(task, **OPTIONS, checkpoint_every=3)["status"] == "failed"
    fit(Logging(), **OPTIONS, checkpoint_every=3)
    assert read_metrics("run") == read_metrics("whole")


def test_a_users_own_metrics_file_is_not_overwritten():
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text("mine")
    with pytest.raises(amp_zoo.UserError, match=r"would overwrite .*metrics\.jsonl"):
        fit(Classifier())
    assert Path("run/metrics.jsonl").read_text() == "mine"


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(amp_zoo.UserError, match=rf"pip install '\.\[{name}\]'"):
        fit(Classifier(), logger=name)


@pytest.fixture
def mlflow_client(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # a database takes seconds to set up
    return pytest.importorskip("mlflow").MlflowClient()


def test_mlflow_gets_one_run_over_a_crash_and_a_resume(mlflow_client):
    def only_run():
        experiment = mlflow_client.get_experiment_by_name("toys")
        (run,) = mlflow_client.search_runs([experiment.experiment_id])
        return run

    options = OPTIONS | {"logger": {"name": "mlflow", "project": "toys"}, "checkpoint_every": 3}
    fit(Logging(crash_at=3), **options)
    assert only_run().info.status == "FAILED"
    fit(Logging(), resume=True, **options | {"steps": 7})
    run = only_run()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert run.data.params["trainer.steps"] == "6"
    assert run.data.tags["resumed_with.trainer.steps"] == "7"
    assert run.data.metrics["task/call _1 or 2_"] == 1.5
    for tag in ("loss/total", "Score/error", "task/number"):
        history = mlflow_client.get_metric_history(run.info.run_id, tag)
        assert [(x.step, x.value) for x in history] == curve(read_metrics("run"), tag)


def test_mlflow_gets_every_value_whatever_it_is_called(mlflow_client):
    names = ["n/a/", "a//b", "../up", "a/./b", ".", "", "x" * 300, "x" * 301, "a (1)", "a [1]", "a"]
    task = Classifier()
    task.after_step = lambda progress: [task.log(name, n) for n, name in enumerate(names)]
    fit(task, logger="mlflow", precision="fp32", steps=1)
    (run,) = mlflow_client.search_runs(
        [x.experiment_id for x in mlflow_client.search_experiments()]
    )
    values = [value for name, value in run.data.metrics.items() if name.startswith("task")]
    assert sorted(values) == list(range(len(names)))
    assert "loss/total" in run.data.metrics


def test_a_tracker_that_fails_refuses_a_start_but_ends_no_run(mlflow_client, monkeypatch, caplog):
    def fail(*args):
        raise ConnectionError("no answer")

    monkeypatch.setattr(trackers.Mlflow, "send", fail)
    assert fit(Classifier(), logger="mlflow", **OPTIONS)["status"] == "finished"
    assert "7 writes to mlflow failed" in caplog.text
    monkeypatch.setattr(trackers.Mlflow, "open", fail)
    with pytest.raises(amp_zoo.UserError, match="logger=mlflow cannot start: no answer"):
        fit(Classifier(), "refused", logger="mlflow")


def wandb_records(path):
    """Read an offline run. It is a LevelDB log: blocks of 32 KiB, in which records may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, records, at, data = path.read_bytes(), [], 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        data, at = data + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            records.append(Record.FromString(data))
            data = b""
        if -at % 2**15 < 7:
            at += -at % 2**15
    return records


def test_wandb_gets_one_run_over_a_crash_and_a_resume(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    options = OPTIONS | {"logger": {"name": "wandb", "project": "toys"}, "checkpoint_every": 3}
    try:
        fit(Logging(crash_at=3), **options)
        (first,) = Path("run/wandb").glob("offline-*/*.wandb")
        records = wandb_records(first)
        first.unlink()  # within one second, the resumed run would take the same folder
        fit(Logging(), **options)
    finally:
        wandb.teardown()
    (second,) = Path("run/wandb").glob("offline-*/*.wandb")
    records += wandb_records(second)

    runs = [x.run for x in records if x.HasField("run")]
    assert {(x.run_id, x.project, x.display_name) for x in runs} == {
        (runs[0].run_id, "toys", "run")
    }
    assert [x.exit.exit_code for x in records if x.HasField("exit")] == [1, 0]
    config = {y.key: json.loads(y.value_json) for x in records for y in x.config.update}
    assert config["trainer"]["steps"] == 6
    rows = [
        {y.key or y.nested_key[0]: json.loads(y.value_json) for y in x.history.item}
        for x in records
    ]
    for tag in ("loss/total", "Score/error", "task/number"):
        assert curve(rows, tag) == curve(read_metrics("run"), tag)
