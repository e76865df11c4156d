import copy
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d

import amp_zoo
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data.scenes import Classes
from amp_zoo.tasks.rcnn.model import build_model
from amp_zoo.tasks.rcnn.pretrained import load_pretrained
from tests.helpers import assert_identical, build_task, job, read_checkpoint, run
from tests.tasks.rcnn.samples import BRIEF, TASKS

HALVES = [torch.float16, torch.bfloat16]
PERSON_KEYPOINTS = detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1.meta["keypoint_names"]


@pytest.mark.parametrize("half", HALVES)
def test_anchors_at_full_size_equal_fp32s_exactly(half):
    def anchors(dtype, keep_fp32=()):
        task = build_task(TASKS["mask"], "task.model.anchor_sizes=[32,64,128,256,512]")
        images = ImageList(torch.empty(1, 3, 800, 1344), [(800, 1344)])
        maps = [torch.empty(1, 1, -(-800 // 2**n), 1344 // 2**n, dtype=dtype) for n in range(2, 7)]
        with amp_zoo.autocast(task, half, [x for x in task.keep_fp32 if x in keep_fp32]):
            return task.model.rpn.anchor_generator(images, maps)[0]

    expected = anchors(torch.float32)
    assert_identical(anchors(half, ["model.rpn.anchor_generator"]), expected)
    if half == torch.bfloat16:
        assert (anchors(half).float() - expected).abs().max() >= 4


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("head", TASKS)
def test_geometry_and_outputs_are_fp32_while_the_trunks_are_half(head, half, monkeypatch):
    task = build_task(TASKS[head], "task.model.min_score=0")
    model, dtypes = task.model, {}

    def record(name, *values):
        floats = [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_floating_point()]
        dtypes.setdefault(name, set()).update(x.dtype for x in floats)

    def watch(owner, name):
        def watched(*args, function=getattr(owner, name)):  # noqa: B008
            record(name, args, result := function(*args))
            return result

        monkeypatch.setattr(owner, name, watched)

    for coder in (model.rpn.box_coder, model.roi_heads.box_coder):
        watch(coder, "encode")
        watch(coder, "decode")
    watch(detection.rpn.box_ops, "batched_nms")
    watch(model.rpn, "filter_proposals")
    trunks = [
        "backbone.body",
        "backbone",
        "rpn.head.conv",
        "roi_heads.box_head",
        f"roi_heads.{head}_head",
    ]
    for name in trunks:
        model.get_submodule(name).register_forward_hook(lambda m, x, y, name=name: record(name, y))

    batch = task.after_transfer(task.collate([task.train_data("train")[x] for x in range(2)]))
    with amp_zoo.autocast(task, half, task.keep_fp32):
        record("losses", task.losses(batch, None))
        with torch.no_grad():
            record("outputs", outputs := task.eval()(batch))
    assert len(outputs[0]["boxes"]) > 0
    geometry = ["encode", "decode", "batched_nms", "filter_proposals", "losses", "outputs"]
    assert dtypes == {name: {half} for name in trunks} | {
        name: {torch.float32} for name in geometry
    }


def reference_model(head):
    """As torchvision builds it for its COCO weights, with frozen BatchNorm."""
    options = {
        "weights": None,
        "weights_backbone": None,
        "box_score_thresh": 0,
        "box_detections_per_img": 3,
    }
    build = (
        detection.maskrcnn_resnet50_fpn if head == "mask" else detection.keypointrcnn_resnet50_fpn
    )
    model = build(**options, min_size=96, max_size=128, rpn_post_nms_top_n_test=20)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.BatchNorm2d):
            frozen = FrozenBatchNorm2d(module.num_features, eps=0.0)
            frozen.weight.fill_(0.02)
            frozen.running_var.fill_(0.001)
            frozen.weight[0], frozen.running_var[0] = (
                1e-8,
                1e-14,
            )  # real networks have dead channels
            model.set_submodule(name, frozen)
    return model.eval()


def save_as_published(model):
    """The published files predate torchvision's present names for these layers."""

    def old_name(name):
        name = re.sub(r"(_blocks\.\d|rpn\.head\.conv)(\.0)+\.", r"\1.", name)
        return re.sub(r"mask_head\.(\d)\.0", lambda x: f"mask_head.mask_fcn{int(x[1]) + 1}", name)

    tensors = {old_name(name): x for name, x in model.state_dict().items()}
    assert "rpn.head.conv.weight" in tensors and "backbone.fpn.inner_blocks.0.weight" in tensors
    torch.save(tensors, "coco.pth")


def finetuned(head, classes, *overrides):
    config = job(f"experiment=finetune_{head}", "task.model.weights=coco.pth", *overrides)
    model = build_model(config.task_config.model, head, classes)
    load_pretrained(model, config.task_config.model, head, classes)
    return model.eval()


def test_with_cocos_weights_the_keypoint_model_is_torchvisions():
    stock = reference_model("keypoint")
    save_as_published(stock)
    few = [
        "task.model.min_score=0",
        "task.model.detections=3",
        "task.model.test_proposals.after_nms=20",
    ]
    ours = finetuned("keypoint", Classes([1], ["person"], PERSON_KEYPOINTS), *few)
    images = [torch.rand(3, 96, 128)]
    with torch.no_grad():
        actual, expected = ours(images)[0], stock(images)[0]
    assert len(expected["boxes"]) == 3
    for name in ("boxes", "scores", "keypoints_scores"):
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-3, atol=1e-2)

    other = finetuned("keypoint", Classes([1], ["fish"], ["a", "b"]))
    assert other.roi_heads.keypoint_predictor.out_channels == 2
    assert_identical(
        other.roi_heads.keypoint_head.state_dict(), stock.roi_heads.keypoint_head.state_dict()
    )


def test_fine_tuning_swaps_the_heads_and_keeps_the_rows_of_cocos_classes():
    stock = reference_model("mask")
    save_as_published(stock)
    ours = finetuned("mask", Classes([4, 9], ["pike", "dog"])).roi_heads
    theirs, dog = stock.roi_heads, 18
    assert_identical(ours.mask_head.state_dict(), theirs.mask_head.state_dict())
    for layer, rows in [
        ("box_predictor.cls_score", 1),
        ("box_predictor.bbox_pred", 4),
        ("mask_predictor.mask_fcn_logits", 1),
    ]:
        new, old = (x.get_submodule(layer).weight.unflatten(0, (-1, rows)) for x in (ours, theirs))
        assert len(new) == 3
        assert_identical(new[[0, 2]], old[[0, dog]])
        assert not any(torch.equal(new[1], row) for row in old)
    with pytest.raises(UserError, match=r"does not fit the model \(backbone.fpn"):
        finetuned("mask", Classes([1], ["dog"]), "task.model.fpn_channels=64")


def test_a_pretrained_backbone_freezes_its_statistics_and_stem_also_after_a_resume():
    tensors = build_task(TASKS["mask"]).model.backbone.body.state_dict()
    torch.save(tensors, "resnet.pth")
    run(TASKS["mask"], *BRIEF, "task.model.backbone_weights=resnet.pth", folder="run")
    run("resume=run", "trainer.steps=4", folder="run")
    trained = read_checkpoint("run")["model"]
    moved = {
        k for k, v in tensors.items() if not torch.equal(v, trained[f"model.backbone.body.{k}"])
    }
    assert moved == {k for k in tensors if re.match(r"layer[234].*(conv\d|downsample\.0)", k)}


def test_a_banner_does_not_change_what_later_images_give():
    task, image = (
        build_task(TASKS["mask"], "task.model.min_score=0").eval(),
        torch.rand(3, 64, 64),
    )
    twin = copy.deepcopy(task)
    with torch.no_grad():
        twin({"image": [torch.rand(3, 44, 448)]})
        assert_identical(twin({"image": [image]}), task({"image": [image]}))
