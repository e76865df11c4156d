"""The figures of docs/results.md, as targets. Run with `scripts/test -m learning`."""

import json
from pathlib import Path

import pytest

from tests.helpers import run
from tests.tasks.rcnn.samples import TASKS, real_coco

pytestmark = pytest.mark.learning
both_precisions = pytest.mark.parametrize("precision", ["precision=fp32", "precision=amp"])


@both_precisions
@pytest.mark.parametrize(("head", "floor"), [("mask", 0.65), ("keypoint", 0.53)])
def test_the_default_runs(head, floor, precision):
    """Each floor is 0.08 below the AP that fp32 was measured to reach."""
    average_precision = run(TASKS[head], precision)["metrics"][f"{head}_ap"]
    print(f"{head}_ap: {average_precision:.3f}")
    assert average_precision >= floor


@both_precisions
def test_penn_fudan(precision, real_data):
    summary = run("experiment=penn_fudan", f"data.root={real_data}/PennFudanPed", precision)
    assert summary["metrics"]["mask_ap"] >= 0.46  # 16 runs had 0.49 or more


@both_precisions
def test_keypoint_rcnn_overfits_eight_real_images(precision, real_data):
    content = json.loads(
        (real_data / "coco/annotations/person_keypoints_train2017.json").read_text()
    )
    first = sorted({x["image_id"] for x in content["annotations"] if x["num_keypoints"]})[:8]
    content["images"] = [x for x in content["images"] if x["id"] in first]
    content["annotations"] = [x for x in content["annotations"] if x["image_id"] in first]
    Path("eight.json").write_text(json.dumps(content))
    files = ["data=coco", f"data.root={real_data}/coco/train2017", "data.annotations=eight.json"]
    options = ["data.val_share=0", "data.flip=false", "trainer.batch_size=1", "trainer.steps=500"]
    summary = run(TASKS["keypoint"], *files, *options, precision)
    assert summary["metrics"]["keypoint_ap50"] >= 0.5


@both_precisions
@pytest.mark.parametrize("head", TASKS)
def test_the_full_recipes_take_two_real_steps(head, precision, real_data):
    recipe = [
        f"experiment=coco_{head}",
        *real_coco(real_data, head),
        "task.model.backbone_weights=random",
    ]
    brief = ["trainer.steps=2", "trainer.accumulate=1", "trainer.workers=0", "data.val_samples=1"]
    summary = run(*recipe, *brief, "precision.initial_scale=256", precision)
    assert (summary["steps"], summary["skipped_steps"]) == (2, 0)
