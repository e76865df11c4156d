import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from amp_zoo.cli.main import main
from tests.helpers import read_checkpoint, read_summary, refusal, run, write_video

TINY = [
    *("device=cpu", "data.crop=[32,32]", "data.val_samples=2", "precision.initial_scale=1024"),
    *("trainer.batch_size=1", "trainer.steps=3"),
]
LONGER = [*TINY, "trainer.steps=40", "trainer.checkpoint_every=1", "trainer.eval_every=7"]


def launch(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", "amp_zoo", *arguments]
    return subprocess.Popen(command, start_new_session=True, **pipes)


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)


def saved_steps():
    exists = Path("run/checkpoints/last.pt").exists()
    return read_checkpoint("run")["state"]["steps"] if exists else 0


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(*LONGER, folder=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return run(*TINY, folder=tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_run(tiny):
    """A finished run of `TINY`, in the folder `run`."""
    shutil.copytree(tiny["folder"], "run")


@pytest.mark.slow
def test_kill_9_at_any_moment_ends_on_the_same_weights(unbroken):
    moments = [
        ([*LONGER, "output_dir=run"], Path("run/config.yaml").exists),
        (["resume=run", "trainer.workers=2"], lambda: saved_steps() >= 5),
        (["resume=run", "trainer.workers=1"], lambda: saved_steps() >= 15 and writing()),
    ]
    writing = Path("run/checkpoints/.last.pt.partial").exists
    for arguments, moment in moments:
        with launch(*arguments) as process:
            wait_for(process, moment)
            os.killpg(process.pid, signal.SIGKILL)
    assert 15 <= saved_steps() < 40
    resumed = run("resume=run", "trainer.workers=0", folder="run")
    for key in ("weights_sha256", "batches_sha256", "metrics", "initial_metrics", "best"):
        assert resumed[key] == unbroken[key]


@pytest.mark.slow
def test_a_signal_to_all_processes_saves_and_stops(unbroken):
    for number in (signal.SIGINT, signal.SIGTERM):
        with launch(*LONGER, "trainer.workers=1", "output_dir=run") as process:
            enough = saved_steps() + 2
            wait_for(process, lambda enough=enough: saved_steps() >= enough)
            os.killpg(process.pid, number)
            output = process.stdout.read()
        assert process.returncode == 128 + number
        assert "resume=run" in output
        assert "Traceback" not in output and "\x1b" not in output
        summary = read_summary("run")
        assert (summary["status"], summary["steps"]) == ("interrupted", saved_steps())
    assert run("resume=run", folder="run")["weights_sha256"] == unbroken["weights_sha256"]


def test_default_folders_are_new_and_precision_changes_no_batch(capsys):
    for precision in ("amp", "amp", "fp32"):
        assert main([*TINY, f"precision={precision}"]) == 0
    names = ["optic_flow-amp-seed0", "optic_flow-amp-seed0-2", "optic_flow-fp32-seed0"]
    amp, again, fp32 = (read_summary(Path("outputs", name)) for name in names)
    assert amp["weights_sha256"] == again["weights_sha256"] != fp32["weights_sha256"]
    assert amp["batches_sha256"] == fp32["batches_sha256"]
    assert (amp["backend"], fp32["backend"]) == ("emulated", "native")
    assert amp["activation_bytes"] < fp32["activation_bytes"]
    assert sorted(path.name for path in Path().iterdir()) == ["outputs"]
    assert "step 3/3  loss" in capsys.readouterr().out


def test_a_finished_run_is_left_and_another_config_refused(tiny_run, capsys):
    written = Path("run/checkpoints/last.pt").stat().st_mtime_ns
    run(*TINY, folder="run")
    assert "seed is 0 there, not 1" in refusal(capsys, *TINY, "seed=1", "output_dir=run")
    assert "mode is train" in refusal(capsys, "mode=evaluate", "checkpoint=run", "output_dir=run")
    assert Path("run/checkpoints/last.pt").stat().st_mtime_ns == written


def test_resume_puts_typed_keys_over_the_stored_ones_and_records_them():
    run(*TINY, "precision=amp_bf16", "task.loss.ssim.radius=2", folder="run")
    summary = run("resume=run", "trainer.steps=5", "task.optimizer.lr=0.5", folder="run")
    assert (summary["steps"], summary["precision"]) == (5, "amp_bf16")
    changes = {change["key"]: change["new"] for change in summary["config_changes"]}
    assert changes == {"trainer.steps": 5, "task.optimizer.lr": 0.5}
    assert read_checkpoint("run")["config"]["task"]["loss"]["ssim"]["radius"] == 2


def test_resume_refuses_by_name_what_the_state_cannot_take(capsys):
    run(*TINY, "task.loss.scales=[1]", folder="run")
    before = Path("run/config.yaml").read_text(), read_summary("run")
    changes = ["seed=1", "trainer.steps=2", "task.model.name=motionnet", "task.optimizer.name=sgd"]
    for change in changes:
        assert change in refusal(capsys, "resume=run", change)
        assert (Path("run/config.yaml").read_text(), read_summary("run")) == before


def test_evaluate_from_a_checkpoint_alone_repeats_the_runs_metrics(tiny):
    Path("alone.pt").write_bytes((tiny["folder"] / "checkpoints/last.pt").read_bytes())
    same = run("mode=evaluate", "checkpoint=alone.pt")
    assert (same["metrics"], same["weights_sha256"]) == (
        tiny["metrics"],
        tiny["weights_sha256"],
    )
    fp32 = run("mode=evaluate", "checkpoint=alone.pt", "precision=fp32")
    assert fp32["metrics"] != same["metrics"]
    assert fp32["metrics"]["epe"] == pytest.approx(same["metrics"]["epe"], rel=0.01)


def test_a_checkpoint_starts_a_new_run_also_under_another_recipe(tiny):
    start = f"checkpoint={tiny['folder']}"
    summary = run(start, "experiment=sintel", "data=samples", *TINY, "trainer.workers=0")
    assert summary["initial_weights_sha256"] == tiny["weights_sha256"]
    assert read_checkpoint(summary["folder"])["config"]["task"]["loss"]["census_from"] == 0.05


def test_a_stored_config_cannot_name_code_to_run(tiny):
    content = read_checkpoint(tiny["folder"])
    content["config"]["task"] |= {"_target_": "os.abort", "_schema_": "os.abort"}
    torch.save(content, "edited.pt")
    assert run("mode=evaluate", "checkpoint=edited.pt")["metrics"] == tiny["metrics"]


def test_the_closing_lines_of_a_prediction_name_its_movie_and_table(capsys):
    write_video("my clip.mp4", torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8))
    run("mode=predict", "input=my clip.mp4", "precision=fp32", folder="out")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Movie: 'out/predictions/my clip.mp4'",
        "Table: 'out/predictions/my clip.csv'",
    ]


def test_scores_on_other_data_are_not_compared_and_the_old_best_is_kept(tiny_run):
    best = Path("run/checkpoints/best.pt").read_bytes()
    summary = run("resume=run", "data.max_motion=12", "trainer.steps=4", folder="run")
    assert (summary["best"]["step"], summary["initial_metrics"]) == (4, {})
    assert Path("run/checkpoints/best-before-step-3.pt").read_bytes() == best


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    run(*TINY)
    assert re.search(
        r"━.*step 3/3  loss [\d.]+  scale 1024  skipped 0  0:00:00 left", capsys.readouterr().out
    )
