"""What users stored must open in every later release. Add a folder for each release."""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import timm
import torch

from amp_zoo.cli.main import main
from amp_zoo.compare.__main__ import main as compare
from amp_zoo.data.images import write_png
from tests.helpers import build_task, read_checkpoint, read_summary, refusal, run

STORED = Path(__file__).parent.parent / "stored"
# Of the large tasks, the default suite opens only the oldest runs.
ARCHIVES = [
    pytest.param(x, marks=[] if x.match("0.1.0/*") or x.match("[os]*") else pytest.mark.slow)
    for x in sorted(STORED.glob("*/*.tar.xz"))
]


@pytest.fixture
def folder():
    return shutil.copytree(STORED / "0.1.0" / "optic_flow-amp-seed0", Path("run").resolve())


def test_a_stored_run_is_evaluated_resumed_and_compared():
    shutil.copytree(STORED / "0.1.0", "runs")
    assert compare(["runs", "--out", "report"]) == 0
    (comparison,) = json.loads(Path("report/comparison.json").read_text())["comparisons"]
    assert comparison["seeds"] == [0]
    for path in Path("runs").glob("*-seed0"):
        before = read_summary(path)
        evaluated = run("mode=evaluate", f"checkpoint={path}")
        assert evaluated["weights_sha256"] == before["weights_sha256"]
        assert evaluated["metrics"] == pytest.approx(before["metrics"], rel=1e-2)
        resumed = run(f"resume={path}", f"trainer.steps={before['steps'] + 1}", folder=path)
        assert resumed["initial_metrics"] == before["initial_metrics"]
        assert [x["key"] for x in resumed["config_changes"]] == ["trainer.steps"]


@pytest.mark.parametrize("file", ARCHIVES, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_stored_run_of_each_task_is_opened_evaluated_and_resumed(file):
    with tarfile.open(file) as archive:
        archive.extractall(filter="data")
    path = Path(file.name.removesuffix(".tar.xz"))
    before, old = read_summary(path), read_checkpoint(path)
    assert any(before["metrics"].values())

    evaluated = run("mode=evaluate", f"checkpoint={path}")
    assert evaluated["weights_sha256"] == before["weights_sha256"]
    scores = {name: evaluated["metrics"][name] for name in before["metrics"]}  # and later ones
    assert scores == pytest.approx(before["metrics"], rel=0.02, abs=1e-3)

    resumed = run(f"resume={path}", f"trainer.steps={before['steps'] + 1}", folder=path)
    assert (resumed["steps"], resumed["skipped_steps"]) == (before["steps"] + 1, 0)
    assert resumed["weights_sha256"] != before["weights_sha256"]
    assert resumed["initial_metrics"] == before["initial_metrics"]
    assert resumed["facts"] == before["facts"]
    assert [x["key"] for x in resumed["config_changes"]] == ["trainer.steps"]
    new = read_checkpoint(path)
    assert new["scaler"]["_growth_tracker"] == old["scaler"]["_growth_tracker"] + 1
    for name, optimizer in old["optimizers"].items():  # Adam goes on from its stored moments
        assert new["optimizers"][name]["state"][0]["step"] == optimizer["state"][0]["step"] + 1


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "half"])
def test_a_checkpoint_from_a_gpu_evaluates_in_any_precision_on_a_cpu(folder, precision):
    content = torch.load(last := folder / "checkpoints/last.pt")
    content["config"]["device"], content["config"]["precision"]["name"] = "cuda:3", "tf32"
    torch.save(content, last)
    assert main(["mode=evaluate", "checkpoint=run", f"precision={precision}", "output_dir=x"]) == 0
    wanted = read_summary(folder)["metrics"]["epe"]
    assert read_summary("x")["metrics"]["epe"] == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_resume_offers_the_checkpoint_before_a_damaged_one(folder, damage, capsys):
    longer = ("trainer.steps=8", "trainer.checkpoint_every=5")
    wanted = run("resume=run", *longer, folder=folder)["weights_sha256"]
    (folder / "summary.json").unlink()
    damage(folder / "checkpoints/last.pt")
    error = refusal(capsys, "resume=run")
    assert "last.pt" in error
    assert "of step 5" in error
    assert main([shlex.split(error)[-1]]) == 0
    assert read_summary(folder)["weights_sha256"] == wanted


def test_a_checkpoint_of_another_task_is_refused(folder, capsys):
    assert "is a run of optic_flow" in refusal(capsys, "task=perceptual", "checkpoint=run")


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_leaves_the_last_checkpoint(folder):
    before = (folder / "checkpoints/last.pt").read_bytes()
    script = (
        "import resource, sys; from amp_zoo.cli.main import main; sys.dont_write_bytecode = True;"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, [{len(before) // 2}] * 2);"
        "sys.exit(main(['resume=run', 'trainer.steps=8']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Error: Cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert (folder / "checkpoints/last.pt").read_bytes() == before
    assert main(["resume=run"]) == 0


def test_a_folder_that_cannot_be_made_is_named(capsys):
    Path("file").touch()
    assert "file/run" in refusal(capsys, "output_dir=file/run")


def test_stepping_back_loses_nothing_also_when_refused_or_repeated(folder, capsys):
    run("resume=run", "trainer.steps=6", folder=folder)
    before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.suffix != ".log"}
    back = "resume=run/checkpoints/previous.pt"
    assert "seed" in refusal(capsys, back, "seed=1")
    assert {path: path.read_bytes() for path in before} == before
    for _ in range(2):
        assert main([back, "trainer.steps=5"]) == 0
    kept = [path.read_bytes() for path in folder.glob("checkpoints/set-aside-*.pt")]
    assert before[folder / "checkpoints/last.pt"] in kept


def test_a_run_that_lists_no_files_is_scored_only_on_a_proved_split(capsys, monkeypatch):
    for number in range(10):
        write_png(Path(f"photos/{number}.png"), torch.rand(3, 32, 32) * (number + 1) / 10)
    tiny = ["+task.network._target_=torch.nn.Conv2d", "+task.network._args_=[3,3,1]"]
    data = ["data=images", "data.root=photos", "data.crop=[32,32]", "data.val_share=0.2"]
    options = ["task.loss.feature_weight=0", "precision=fp32", "trainer.steps=1"]
    trained = run("task=perceptual", *tiny, *data, *options, folder="old")
    monkeypatch.setattr("amp_zoo.cli.compose.require_trust", lambda *_: None)
    content = read_checkpoint("old")
    del content["optional_state"]  # as release 0.1.0 wrote it
    torch.save(content, "old/checkpoints/last.pt")
    evaluate = ("mode=evaluate", "checkpoint=old")

    def begin_at(seconds):
        (events,) = Path("old").glob("events.*")
        events.rename(f"old/events.out.tfevents.{int(seconds)}.host")

    begin_at(0)  # only the score can prove it, also where the files have moved
    shutil.copytree("photos", "more")
    write_png(Path("more/00.png"), torch.rand(3, 32, 32))
    assert run(*evaluate, "data.root=more")["metrics"] == trained["metrics"]
    Path("photos").rename("moved")
    assert run(*evaluate, "data.root=moved")["metrics"] == trained["metrics"]
    Path("more").rename("photos")
    for opening in (evaluate, ("resume=old", "trainer.steps=2"), ("checkpoint=old",)):
        assert "could be scored on images" in refusal(capsys, *opening)
    run(*evaluate, "data.val_root=moved")

    Path("photos/00.png").unlink()
    content["state"]["metrics"] = dict.fromkeys(trained["metrics"], 0.0)
    torch.save(content, "old/checkpoints/last.pt")
    assert "could be scored on images" in refusal(capsys, *evaluate)
    begin_at(time.time() + 2)  # now the files' times prove it
    assert run(*evaluate)["metrics"] == trained["metrics"]


def test_a_stored_run_keeps_its_normalisation_and_a_new_one_has_its_encoders():
    overrides = ("task=perceptual", "task.model.encoder=tu-tf_efficientnet_lite0")
    task = build_task(*overrides, "task.loss.feature_weight=0")
    published = timm.get_pretrained_cfg("tf_efficientnet_lite0")
    assert task.facts() == {"normalisation": {"mean": [*published.mean], "std": [*published.std]}}
    white = torch.ones(3, 1, 1)
    for facts, expected in ((task.facts(), [1, 1, 1]), ({}, [2.249, 2.429, 2.64])):
        restored = type(task).restore(task.config, facts)
        assert restored.model.normalise(white).flatten().tolist() == pytest.approx(expected, 1e-3)
        assert restored.facts() == facts
