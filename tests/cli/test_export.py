import torch
import torchvision

from amp_zoo.runs.checkpoint import Checkpoint
from tests.helpers import build_task, run

BRIEF = ("trainer.steps=1", "trainer.batch_size=1", "data.val_samples=1", "precision=amp_bf16")


def export(*overrides):
    trained = run(*overrides, *BRIEF)["folder"]
    task = build_task(*overrides).eval()
    task.load_state_dict(Checkpoint.load(trained).model)
    folder = run("mode=export", f"checkpoint={trained}")["folder"]
    return task, torch.load(folder / "weights.pth", weights_only=True)


@torch.no_grad()
def outputs_of(model, *inputs):
    return model.eval()(*inputs)


def test_mask_rcnn_runs_in_torchvision_alone():
    task, weights = export(
        *("experiment=coco_mask", "data=shapes", "task.model.backbone_weights=random"),
        *("data.short_sides=[64]", "data.test_short_side=64", "task.model.regions_per_image=8"),
        *("trainer.accumulate=1", "trainer.workers=0", "task.model.detections=3"),
        "task.model.test_proposals.after_nms=20",
    )
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=5,
        min_size=128,
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=3,
    )
    model.load_state_dict(weights)
    images = [torch.rand(3, 128, 128)]
    found, wanted = (outputs_of(x, images)[0] for x in (model, task.model))
    assert len(wanted["boxes"]) > 0
    torch.testing.assert_close(found["boxes"], wanted["boxes"], atol=0.1, rtol=0)
