"""No mode overwrites what it did not write, or loses finished results to a later error."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from amp_zoo.callbacks.tensorboard import MAX_IMAGE_PIXELS, write_evaluation
from amp_zoo.cli.main import main
from amp_zoo.data.images import write_png
from amp_zoo.engine.inference import Evaluation
from amp_zoo.errors import UserError
from amp_zoo.runs.folder import RunFolder
from tests.engine.toys import Classifier, fit
from tests.helpers import build_task, read_board, read_summary, refusal, run

FLOW = ("data=video", "data.crop=[32,32]", "trainer.batch_size=1", "precision=fp32")


def write_frames(folder, numbers):
    for number in numbers:
        write_png(Path(folder, f"{number}.png"), torch.rand(3, 32, 32))


@pytest.fixture(scope="module")
def modes(tmp_path_factory):
    """The arguments of each mode, and a file that it writes."""
    folder = tmp_path_factory.mktemp("modes")
    write_frames(frames := folder / "frames", range(3))
    train = ("device=cpu", *FLOW, f"data.root={frames}", "trainer.steps=1")
    run(*train, folder=folder / "run")
    stored = ("device=cpu", f"checkpoint={folder}/run")
    return {
        "train": (train, "checkpoints/previous.pt"),
        "evaluate": (("mode=evaluate", *stored), "summary.json"),
        "predict": (("mode=predict", *stored, f"input={frames}"), "predictions/0.flo"),
        "diagnose": (("mode=diagnose", *stored), "modules.txt"),
        "export": (("mode=export", *stored), "weights.pth"),
    }


@pytest.mark.parametrize("mode", ["train", "evaluate", "predict", "diagnose", "export"])
def test_a_users_file_is_spared(mode, modes, capsys):
    arguments, name = modes[mode]
    mine = Path("out", name)
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert name in refusal(capsys, *arguments, "output_dir=out")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("mode", ["predict", "export"])
def test_a_mode_repeats_over_its_own_results_until_one_is_edited(mode, modes, capsys):
    arguments, name = modes[mode]
    for _ in range(2):
        run(*arguments, folder="out")
    Path("out", name).write_text("corrected by hand")
    assert name in refusal(capsys, *arguments, "output_dir=out")
    assert Path("out", name).read_text() == "corrected by hand"


@pytest.mark.parametrize(
    ("mode", "first_lost"),
    [
        *(("train", "config.yaml"), ("train", "best.pt"), ("train", "last.pt")),
        *(("evaluate", "summary.json"), ("predict", "1.flo"), ("export", "weights.pth")),
    ],
)
def test_a_full_disk_exits_with_1_and_the_same_command_then_works(
    mode, first_lost, modes, monkeypatch, capsys
):
    replace, lost = Path.replace, []

    def replace_until_full(path, target):
        if lost or Path(target).name == first_lost:
            lost.append(target)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    arguments = [*modes[mode][0], "output_dir=out"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_full)
        assert main(arguments) == 1
    output = capsys.readouterr()
    assert f"{first_lost}: No space left" in output.err
    assert "Traceback" not in output.err
    assert not list(Path("out").rglob("*.partial"))
    if mode == "evaluate":
        assert "photometric_error" in output.out
    if mode == "predict":
        assert sorted(x.name for x in Path("out/predictions").iterdir()) == ["0.flo", "0.png"]
    assert main(arguments) == 0


def test_a_killed_prediction_may_be_repeated(modes, monkeypatch):
    arguments, replace = modes["predict"][0], Path.replace

    def keep_what_a_kill_would_leave(path, target):
        replace(path, target)
        if Path(target).name == "1.flo":
            shutil.copytree("out", "killed")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", keep_what_a_kill_would_leave)
        run(*arguments, folder="out")
    assert not Path("killed/predictions/1.png").exists()
    run(*arguments, folder="killed")
    assert Path("killed/predictions/1.png").exists()


@pytest.mark.parametrize("name", ["multirun.yaml", "optimization_results.yaml"])
def test_a_sweep_spares_a_users_file_that_hydra_would_overwrite(name, modes, capsys):
    Path(name).write_text(mine := "hydra:\n  mode: MULTIRUN\n")
    assert name in refusal(capsys, "-m", *modes["train"][0], "seed=0,1", "output_dir=.")
    assert Path(name).read_text() == mine


def test_detections_so_far_outlive_an_error_and_spare_whole_results(tmp_path):
    task = build_task("task=mask_rcnn", "task.model.fpn_channels=16", "task.model.box_width=16")
    write_frames("in", range(3))
    found = {"labels": torch.tensor([1]), "scores": torch.ones(1), "masks": torch.ones(1, 1, 2, 2)}

    def predict():
        boxes = torch.tensor([[0.0, 0, 9, 9]])
        task.predict(tmp_path / "in", Path("out"), lambda _: [found | {"boxes": boxes}])

    def ids(name):
        return [x["image_id"] for x in json.loads(Path("out", name).read_text())]

    def fail():
        Path("in/2.png").write_bytes(Path("in/2.png").read_bytes()[:200])
        with pytest.raises(UserError, match=r"2\.png"):
            predict()

    fail()
    assert ids("results.json") == [0, 1]
    write_frames("in", [2])
    predict()
    fail()
    assert (ids("results.json"), ids("results-partial.json")) == ([0, 1, 2], [0, 1])


def test_changed_validation_files_are_recorded_and_start_the_search_for_the_best_again():
    write_frames("frames", range(30))
    first = run(*FLOW, "data.root=frames", "trainer.steps=1", folder="run")
    Path("frames/0.png").unlink()
    second = run("resume=run", "trainer.steps=2", folder="run")
    assert second["initial_metrics"] == first["initial_metrics"]
    Path("frames/29.png").unlink()
    third = run("resume=run", "trainer.steps=3", folder="run")
    changes = [(x["key"], x["new"]) for x in third["config_changes"] if x["old"] is None]
    assert changes == [("training data", "1 gone (0.png)"), ("validation data", "1 gone (29.png)")]
    assert (third["best"]["step"], third["initial_metrics"]) == (3, {})
    assert Path("run/checkpoints/best-before-step-2.pt").exists()

    for number in range(1, 27):
        Path(f"frames/{number}.png").unlink()
    assert run("mode=evaluate", "checkpoint=run")["metrics"] == third["metrics"]


def test_a_users_data_set_that_changes_its_size_is_reported(capsys):
    fit(Classifier(), steps=2)
    task = Classifier()
    samples = task.validation_data()
    task.validation_data = lambda: [samples[0]]
    fit(task, steps=3, resume=True)
    assert f"it has 1 samples, and not {len(samples)}" in capsys.readouterr().err
    assert read_summary("run")["best"]["step"] == 3


def test_no_best_checkpoint_that_was_set_aside_is_overwritten():
    folder = RunFolder(Path("run"))
    folder.best_checkpoint.parent.mkdir(parents=True)
    for content in "ab":
        folder.best_checkpoint.write_text(content)
        folder.set_best_aside(5)
    assert sorted(x.read_text() for x in folder.best_checkpoint.parent.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("white", [torch.tensor(1.0), torch.tensor(255, dtype=torch.uint8)])
def test_images_for_tensorboard_are_bounded(white):
    images = {"large": white.expand(3, 1080, 3840), "small": white.expand(3, 64, 96)}
    with torch.utils.tensorboard.SummaryWriter("run") as writer:
        write_evaluation(writer, Evaluation({}, images), None, 0)
    large, small = (read_board("run").Images(tag)[0] for tag in images)
    assert 0.99 * MAX_IMAGE_PIXELS < large.height * large.width <= MAX_IMAGE_PIXELS
    assert large.width / large.height == pytest.approx(3840 / 1080, rel=0.01)
    assert (small.height, small.width) == (64, 96)
