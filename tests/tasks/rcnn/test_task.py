import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection.roi_heads import project_masks_on_boxes

from amp_zoo.data.images import read_image
from tests.helpers import build_task, read_board, refusal, run
from tests.tasks.rcnn.samples import (
    BRIEF,
    TASKS,
    finished_target,
    real_coco,
    small_coco,
    write_coco,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16", "amp_naive", "half"])
@pytest.mark.parametrize("head", TASKS)
def test_each_precision_steps_offline_and_logs_each_loss(head, precision, device):
    summary = run(
        TASKS[head], *BRIEF, f"precision={precision}", f"device={device}", "trainer.steps=1"
    )
    assert summary["skipped_steps"] == 0
    assert 0 <= summary["metrics"][summary["primary_metric"]] <= 1
    assert "protected nothing" not in (summary["folder"] / "run.log").read_text()
    tags = read_board(summary["folder"]).Tags()
    terms = ["total", "objectness", "rpn_box_reg", "classifier", "box_reg", head]
    assert {x for x in tags["scalars"] if x.startswith("loss/")} == {f"loss/{x}" for x in terms}
    assert "found_and_true/sample_0" in tags["images"]


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.slow
def test_precision_changes_no_batch_and_workers_no_weight(head):
    fp32, amp, busy = (
        run(TASKS[head], *BRIEF, option)
        for option in ("precision=fp32", "seed=0", "trainer.workers=1")
    )
    assert fp32["batches_sha256"] == amp["batches_sha256"]
    assert fp32["weights_sha256"] != amp["weights_sha256"] == busy["weights_sha256"]


def perfect_outputs(task, scene, size, error=0.0):
    """What a model would return if it knew the targets that it is trained on."""
    target = finished_target(scene, size, task.head, task.classes)
    output = target | {"scores": torch.linspace(1, 0.6, len(target["boxes"]))}
    if task.head == "mask":
        each = torch.arange(len(target["boxes"]))
        output["masks"] = project_masks_on_boxes(target["masks"], target["boxes"], each, 28)[
            :, None
        ]
    else:
        # The evaluator ignores an unmatched person without keypoints only if none is detected.
        labelled = target["keypoints"][..., 2].any(1)
        output = {name: values[labelled] for name, values in output.items()}
        output["keypoints"] = output["keypoints"] + error
    return [output | {"boxes": output["boxes"] + error}]


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.slow
def test_true_annotations_survive_loading_resizing_and_writing(head, real_data):
    task = build_task(*real_coco(real_data, head), "data.test_short_side=800", "data.max_side=1333")
    scenes, samples, config = task.data.validation, task.validation_data(), task.config.data
    by_name = sorted(range(len(scenes)), key=lambda index: scenes.path(index).name)
    primary, kinds = f"{head}_ap", {"mask": ["segm", "bbox"], "keypoint": ["keypoints"]}[head]

    def official_and_our_scores(error):
        order = iter(by_name)

        def infer(batch):
            return perfect_outputs(task, scenes[next(order)], batch["pixels"][0].shape[1:], error)

        task.predict(config.val_root, Path("out"), infer)
        official = []
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO(config.val_annotations)
            truth.dataset.setdefault("info", {})
            for kind in kinds:
                evaluator = COCOeval(truth, truth.loadRes("out/results.json"), kind)
                evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
                official.append(evaluator.stats[0])
        order = iter(range(len(scenes)))
        batches = [task.collate([samples[index]]) for index in range(len(scenes))]
        return official, task.summarize(
            [task.measure(task.after_transfer(x), infer(x)) for x in batches]
        )

    official, actual = official_and_our_scores(error=0)
    print(f"round trip: {dict(zip(kinds, official, strict=True))}")
    assert min(official) > 0.95
    assert actual[primary] == pytest.approx(official[0])
    official, actual = official_and_our_scores(error=6)
    assert actual[primary] == pytest.approx(official[0], abs=0.005)
    assert actual[primary] < 0.9


@pytest.mark.parametrize("head", TASKS)
def test_no_detections_score_zero(head):
    task = build_task(TASKS[head])
    metrics = task.summarize([(task.validation_data()[0]["target"], [])])
    assert {x for name, x in metrics.items() if "_ap" in name} == {0}


@pytest.mark.parametrize("head", TASKS)
def test_a_users_files_train_and_are_predicted_with_their_own_ids(head, capsys):
    small = ["data.short_sides=[64]", "data.test_short_side=64", "task.model.min_score=0"]
    trained = run(
        TASKS[head],
        *write_coco(small_coco()),
        *BRIEF,
        *small,
        "trainer.batch_size=1",
        "trainer.steps=3",
    )
    checkpoint = f"checkpoint={trained['folder']}"
    assert trained["skipped_steps"] == 0  # one of the three steps had only the empty image
    evaluated = run("mode=evaluate", checkpoint)
    assert all(evaluated[key] == trained[key] for key in ("metrics", "weights_sha256"))
    drawn = "data=shapes" if head == "mask" else "data=figures"
    assert "model's classes" in refusal(capsys, "mode=evaluate", checkpoint, drawn)

    def predicted(source):
        folder = run("mode=predict", checkpoint, f"input={source}")["folder"] / "predictions"
        assert read_image(folder / "p70.png").shape == (3, 40, 60)
        return json.loads((folder / "results.json").read_text())

    results = predicted("images")
    assert {x["image_id"] for x in results} == {70, 0, 5}
    assert {x["category_id"] for x in results} <= {7, 90}
    assert all(0 <= x["bbox"][0] <= x["bbox"][0] + x["bbox"][2] <= 60.01 for x in results)
    assert (
        results[0]["segmentation"]["size"] == [40, 60]
        if head == "mask"
        else results[0]["keypoints"]
    )

    shutil.move("images/p70.png", "p70.png")
    shutil.rmtree("images")
    Path("labels.json").unlink()
    assert {x["image_id"] for x in predicted("p70.png")} == {"p70"}


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.slow
def test_real_coco_trains_and_evaluates(head, real_data):
    summary = run(*real_coco(real_data, head), *BRIEF, "data.val_samples=4")
    assert summary["skipped_steps"] == 0
    files = [x.split("'")[1] for x in real_coco(real_data, head) if "annotations=" in x]
    used = {x["category_id"] for f in files for x in json.loads(Path(f).read_text())["annotations"]}
    assert summary["facts"]["classes"]["ids"] == sorted(used)
    assert 0 <= summary["metrics"][f"{head}_ap"] <= 1


def test_a_recipe_refuses_another_task(capsys):
    error = refusal(capsys, "experiment=penn_fudan", "task=keypoint_rcnn")
    assert "recipe for task=mask_rcnn" in error


def test_results_use_the_numbering_of_the_file_that_lists_the_image(tmp_path):
    overrides, other = write_coco(small_coco()), small_coco()
    shutil.copytree("images", "val")
    other["categories"][0]["name"], other["categories"][1]["name"] = "carp", "pike"
    Path("val.json").write_text(json.dumps(other))
    task = build_task(
        TASKS["mask"], *overrides, "data.val_annotations=val.json", "data.val_root=val"
    )
    carp = {"labels": torch.tensor([1]), "scores": torch.ones(1), "masks": torch.ones(1, 1, 2, 2)}
    for folder, expected in (("images", 7), ("val", 90)):
        task.predict(
            tmp_path / folder,
            Path("out"),
            lambda _: [carp | {"boxes": torch.tensor([[0.0, 0, 9, 9]])}],
        )
        assert {x["category_id"] for x in json.loads(Path("out/results.json").read_text())} == {
            expected
        }
