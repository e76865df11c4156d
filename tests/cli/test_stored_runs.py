"""What users stored must open in every later release. Add a folder for each release."""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from amp_zoo.cli.main import main
from amp_zoo.compare.__main__ import main as compare
from tests.helpers import read_checkpoint, read_summary, refusal, run

STORED = Path(__file__).parent.parent / "stored"
# Of the large tasks, the default suite opens only the oldest runs.
ARCHIVES = [
    pytest.param(x, marks=[] if x.match("0.1.0/*") or x.match("optic*") else pytest.mark.slow)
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
    assert evaluated["metrics"] == pytest.approx(before["metrics"], rel=0.02, abs=1e-3)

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
