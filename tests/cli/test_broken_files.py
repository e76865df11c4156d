import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from amp_zoo.data.images import write_png
from amp_zoo.tasks.optic_flow.data.formats import write_flo
from tests.helpers import build_task, read_summary, refusal, run

SKIP = "trainer.skip_broken_files=true"
BRIEF = ("trainer.steps=4", "trainer.batch_size=2", "precision=fp32", "data.root=d")
TASKS = {
    "optic_flow": ("data=video", "data.val_share=0"),
    "perceptual": (
        *("data=images", "data.val_share=0", "task.loss.feature_weight=0"),
        "task.model.weights=random",
    ),
    "mask_rcnn": (
        *("data=coco", "data.annotations=d/a.json", "data.val_share=0", "data.short_sides=[64]"),
        *("data.test_short_side=64", "task.model.backbone_weights=random"),
    ),
    "domain_adaptation": (
        *("data=label_folders", "data.class_names=[a,b]", "data.size=[48,48]", "data.crop=[48,48]"),
        *("data.source=.", "data.target=.", "data.validation=.", "task.model.weights=random"),
        "task.stages=[warmup,batch_norm,soft_labels,prototypes,stage1]",
    ),
}


def command(task):
    return (f"task={task}", *BRIEF, *TASKS[task])


def lay_out(task, size=(48, 48)):
    """Six pictures in the task's layout. Returns the third."""
    for number in range(6):
        write_png(Path(f"d/images/{number}.png"), torch.rand(3, *size))
        if task == "domain_adaptation":
            write_png(Path(f"d/labels/{number}.png"), torch.randint(2, (1, *size)).byte())
    height, width = size
    outline = [[0, 0, width, 0, width, height, 0, height]]
    content = {
        "images": [
            {"id": n, "file_name": f"images/{n}.png", "height": height, "width": width}
            for n in range(6)
        ],
        "annotations": [
            {"image_id": n, "category_id": 1, "segmentation": outline} for n in range(6)
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    Path("d/a.json").write_text(json.dumps(content))
    return Path("d/images/2.png")


@pytest.mark.parametrize("task", TASKS)
def test_a_file_that_is_no_picture_is_named_before_the_first_step(task, capsys):
    lay_out(task).write_text("<html>Not found</html>")
    error = refusal(capsys, *command(task), "output_dir=run")
    assert "2.png is not an image" in error
    assert SKIP in error


@pytest.mark.parametrize("task", TASKS)
def test_a_picture_cut_short_is_left_out_and_counted_once(task, capsys):
    file = lay_out(task)
    file.write_bytes(file.read_bytes()[:200])
    summary = run(*command(task), SKIP)
    (reason,) = summary["skipped_files"]
    assert "2.png" in reason
    assert "Broken files left out: 1" in capsys.readouterr().out

    typed = ("mode=predict", f"checkpoint={summary['folder']}", "input=d/images")
    predicted = run(*typed)
    names = {path.stem for path in predicted["folder"].rglob("*.png")}
    assert names == set("034" if task == "optic_flow" else "01345")
    assert predicted["skipped_files"] == [reason]
    assert "2.png" in refusal(capsys, *typed, "trainer.skip_broken_files=false")


def test_a_run_that_meets_one_stops_with_its_name_and_goes_on_without_it():
    file = lay_out("perceptual")
    file.write_bytes(file.read_bytes()[:200])
    typed = command("perceptual")  # optic flow reads its frames before the run, for their motion
    failed = run(*typed, code=1)
    assert "2.png" in failed["failure"]["message"]
    resumed = run(f"resume={failed['folder']}", SKIP, folder=failed["folder"])
    with_workers = run(*typed, SKIP, "trainer.workers=2")
    assert resumed["weights_sha256"] == with_workers["weights_sha256"]
    assert len(with_workers["skipped_files"]) == 1
    run(f"resume={failed['folder']}", "trainer.steps=5", folder=failed["folder"])
    assert len(read_summary(failed["folder"])["skipped_files"]) == 1


@pytest.mark.parametrize(
    ("task", "missing"), [("mask_rcnn", "images"), ("domain_adaptation", "labels")]
)
def test_a_missing_file_is_named_or_left_out(task, missing, capsys):
    lay_out(task)
    Path(f"d/{missing}/2.png").unlink()
    assert "2.png" in refusal(capsys, *command(task))
    assert all("2.png" in reason for reason in run(*command(task), SKIP)["skipped_files"] or [""])


def test_a_stated_size_that_differs_is_named_at_the_start(capsys):
    Image.new("RGB", (30, 20)).save(lay_out("mask_rcnn"))
    assert "2.png is 30×20, but" in refusal(capsys, *command("mask_rcnn"))


def test_skipping_does_not_hide_that_nothing_can_be_read():
    for file in lay_out("optic_flow").parent.iterdir():
        file.write_text("")
    assert ".png" in run(*command("optic_flow"), SKIP, code=1)["failure"]["message"]


@pytest.mark.parametrize("task", TASKS)
def test_tiny_pictures_train_and_are_predicted_at_their_size(task):
    lay_out(task, size := (1, 3))
    summary = run(*command(task), "trainer.steps=2")
    folder = run("mode=predict", f"checkpoint={summary['folder']}", "input=d/images")["folder"]
    assert {Image.open(path).size for path in folder.rglob("*.png")} == {size[::-1]}


def test_a_mask_of_0_and_255_is_not_read_as_background_alone(capsys):
    lay_out("domain_adaptation")
    for path in Path("d/labels").iterdir():
        write_png(path, 255 * torch.randint(2, (1, 48, 48)).byte())
    assert "has b." in refusal(capsys, *command("domain_adaptation"))


@pytest.mark.parametrize(("name", "mode"), [("1_mask.png", "RGB"), ("1_mask.jpg", "L")])
def test_an_instance_map_without_exact_ids_is_named_before_training(name, mode, capsys):
    write_png(Path("d/PNGImages/1.png"), torch.rand(3, 8, 8))
    Path("d/PedMasks").mkdir()
    Image.new(mode, (8, 8)).save(f"d/PedMasks/{name}")
    assert name in refusal(
        capsys, "experiment=penn_fudan", "task.model.backbone_weights=random", "data.root=d"
    )


def test_no_pair_spans_a_missing_sintel_frame(caplog):
    for number in (1, 2, 4, 5):
        write_png(
            Path(f"d/training/clean/a/frame_000{number}.png"), torch.full((3, 32, 32), 0.1 * number)
        )
        write_flo(
            Path(f"d/training/flow/a/frame_000{number}.FLO"), torch.full((2, 32, 32), 1.0 * number)
        )
    samples = build_task("data=sintel", "data.root=d").validation_data()
    assert [samples[x]["target"][0, 0, 0] for x in range(len(samples))] == [1, 4]
    assert "frame_0002.png and frame_0004.png" in caplog.text
