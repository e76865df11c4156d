import segmentation_models_pytorch as smp
import torch
import torchvision

from amp_zoo.networks.imagenet import MEAN, STD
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


def test_the_unet_runs_in_smp_alone():
    task, weights = export("task=perceptual", "task.loss.feature_weight=0", "data.max_side=64")
    unet = smp.Unet(
        "resnet18",
        encoder_weights=None,
        decoder_channels=(32, 32, 32, 32, 16),
        classes=3,
        activation="sigmoid",
    )
    unet.load_state_dict(weights)
    images = torch.rand(1, 3, 64, 64)
    normalised = torchvision.transforms.Normalize(MEAN, STD)(images)
    torch.testing.assert_close(outputs_of(unet, normalised), outputs_of(task.model, images))


def test_raft_runs_in_torchvision_alone():
    task, weights = export("task.model.name=raft_small", "task.model.raft_small.iterations=2")
    raft = torchvision.models.optical_flow.raft_small()
    raft.load_state_dict(weights)
    frames = torch.rand(1, 2, 3, 128, 128)
    found = outputs_of(raft, *(2 * frames - 1).unbind(1), 2)[-1]
    torch.testing.assert_close(found, outputs_of(task.model, frames, False)[0])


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
