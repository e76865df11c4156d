"""The exported weights, in a freshly built network, predict what the trained task does."""

import pytest
import torch
from torchvision.models import detection

from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.tasks.rcnn.model import build_model
from tests.helpers import assert_identical, build_task, run
from tests.tasks.rcnn.samples import TASKS

BRIEF = [
    *("trainer.steps=1", "trainer.batch_size=1", "trainer.accumulate=1", "trainer.workers=0"),
    *("data.val_samples=1", "data.short_sides=[64]", "data.test_short_side=64"),
    *("task.model.backbone_weights=random", "task.model.regions_per_image=8"),
    *("task.model.test_proposals.after_nms=20", "task.model.detections=3"),
    *("task.model.min_score=0", "precision=amp_bf16"),
]


def export(*overrides):
    """Train for a step, and return the task from its checkpoint and the exported weights."""
    trained = run(*overrides, *BRIEF)["folder"]
    task = build_task(*overrides, *BRIEF).eval()
    task.load_state_dict(Checkpoint.load(trained).model)
    folder = run("mode=export", f"checkpoint={trained}")["folder"]
    return task, torch.load(folder / "weights.pth", weights_only=True)


@torch.no_grad()
def actual_and_expected(model, weights, task):
    model.load_state_dict(weights, strict=True)
    images = [torch.rand(3, 128, 128)]
    actual, expected = model.eval()(images)[0], task({"image": images})[0]
    assert len(expected["boxes"]) == 3
    expected.pop("keypoints_confidence", None)  # torchvision has none
    return actual, expected


@pytest.mark.parametrize("head", TASKS)
def test_the_light_model_predicts_what_the_task_does(head):
    task, weights = export(TASKS[head])
    model = build_model(task.config.model, head, task.classes)
    actual, expected = actual_and_expected(model, weights, task)
    assert f"{head}s" in expected
    assert_identical(actual, expected)


@pytest.mark.parametrize(("head", "data"), [("mask", "shapes"), ("keypoint", "figures")])
@pytest.mark.slow
def test_the_reference_model_runs_in_torchvision_alone(head, data):
    task, weights = export(f"experiment=coco_{head}", f"data={data}")
    options = {
        "weights_backbone": None,
        "num_classes": len(task.classes.ids) + 1,
        "min_size": 128,
        "rpn_post_nms_top_n_test": 20,
        "box_detections_per_img": 3,
        "box_score_thresh": 0,
    }
    if head == "mask":
        model = detection.maskrcnn_resnet50_fpn(**options)
    else:
        count = len(task.classes.keypoints)
        model = detection.keypointrcnn_resnet50_fpn(num_keypoints=count, **options)
    actual, expected = actual_and_expected(model, weights, task)
    if head == "mask":  # torchvision's model pastes its masks into the image, and ours does not
        pasted = detection.roi_heads.paste_masks_in_image
        expected["masks"] = pasted(expected["masks"], actual["boxes"], (128, 128))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=1e-3)
