"""timm's backbones, and a user's backbone, loss terms and augmentation."""

import pickle
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F

import amp_zoo
from amp_zoo.data.images import write_png
from amp_zoo.errors import UserError
from tests.helpers import assert_identical, build_task, read_metrics, refusal, run
from tests.tasks.rcnn.samples import BRIEF, TASKS, small_coco, write_coco

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

V2 = "torchvision.transforms.v2"
MINE = """\
    import torch
    from torch import nn

    class Stages(nn.Module):
        keep_fp32 = ["layers.0"]

        def __init__(self, strides=(4, 8, 16, 32), out_channels=None, last=False, multiple=32):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(3, 6, x, x) for x in strides)
            self.out_channels, self.last, self.size_multiple = out_channels, last, multiple

        def forward(self, images):
            assert images.shape[-1] % self.size_multiple == 0
            maps = [layer(images) for layer in self.layers]
            return [x.permute(0, 2, 3, 1) for x in maps] if self.last else maps

    def energy(features, targets):
        assert features["0"].dtype == torch.float32 and len(features["pool"]) == len(targets)
        return features["0"].square().mean() + 0 * targets[0]["boxes"].sum()

    def right_part(image, target):
        from torchvision.transforms.v2.functional import crop
        moved = {k: crop(x, 0, 32, 40, 28) if type(x) is not torch.Tensor else x
                 for k, x in target.items()}
        return crop(image, 0, 32, 40, 28), moved
"""
SMALL = (
    *("task.model.fpn_channels=8", "task.model.box_width=8", "task.model.head_widths=[8]"),
    *("task.model.regions_per_image=8", "task.model.detections=3"),
    *("data.short_sides=[64]", "data.test_short_side=64"),
)
OWN = (*SMALL, "+task.network._target_=mine.Stages")
PYRAMID_SIZES = [(16, 24), (8, 12), (4, 6), (2, 3), (1, 2)]  # of an image of 64×96


@pytest.fixture(autouse=True)
def mine(write_mine):
    write_mine(MINE)


def levels_of(task, images):
    levels = task.eval().model.backbone(images)
    assert list(levels) == ["0", "1", "2", "3", "pool"]
    return list(levels.values())


@pytest.mark.parametrize("head", TASKS)
def test_all_three_parts_train_and_the_run_loads_with_trust(head):
    extra = "+task.extra_losses.energy._target_=mine.energy"
    augment = f"+task.augment={{_target_:{V2}.RandomAffine,degrees:20,translate:[0.4,0.4]}}"
    summary = run(TASKS[head], *OWN, extra, augment, *BRIEF, "trainer.log_every=1", folder="run")
    assert summary["skipped_steps"] == 0
    assert summary["keep_fp32"][-2:] == ["model.backbone.body.layers.0", "own_terms"]
    steps = [line for line in read_metrics("run") if "loss/total" in line]
    assert steps and all(x["loss/energy"] > 0 and "task/dropped_objects" in x for x in steps)
    with pytest.raises(UserError, match="trust_code=True"):
        amp_zoo.load("run")
    detections = amp_zoo.load("run", trust_code=True).predict(torch.rand(3, 50, 70))
    assert detections["boxes"].shape == (3, 4)


def test_a_backbone_with_a_pyramid_of_its_own_is_used_as_it_is():
    task = build_task(TASKS["mask"], *OWN, "+task.network.out_channels=6")
    images = torch.rand(1, 3, 64, 96)
    own = task.model.backbone.body(images)
    assert_identical(levels_of(task, images), [*own, F.max_pool2d(own[-1], 1, 2)])
    assert task.model.rpn.head.cls_logits.in_channels == 6


@pytest.mark.learning
@pytest.mark.parametrize(
    ("network", "channels"),
    [
        (
            "_target_:torchvision.models.detection.backbone_utils.resnet_fpn_backbone,"
            "backbone_name:resnet18,weights:null",
            256,
        ),
        ("_target_:timm.create_model,model_name:test_mambaout,features_only:true", 8),
    ],
)
def test_the_libraries_own_functions_build_a_backbone(network, channels):
    task = build_task(TASKS["mask"], *SMALL, f"+task.network={{{network}}}")
    levels = levels_of(task, torch.rand(1, 3, 64, 96))
    assert [x.shape for x in levels] == [(1, channels, *size) for size in PYRAMID_SIZES]


@pytest.mark.parametrize(
    "keys",
    [
        "strides:[2,4,8,16,32]",
        "strides:[16],out_channels:6",
        "last:true",
        "strides:[14],multiple:14",
    ],
)
def test_any_other_backbone_gets_a_pyramid(keys):
    task = build_task(TASKS["mask"], *SMALL, f"+task.network={{_target_:mine.Stages,{keys}}}")
    levels = levels_of(task, torch.rand(1, 3, 64, 96))
    assert [x.shape for x in levels] == [(1, 8, *size) for size in PYRAMID_SIZES]
    sum(x.square().sum() for x in levels).backward()
    layers = task.model.backbone.body.layers
    assert [x.weight.grad is not None for x in layers] == [x.stride[0] > 2 for x in layers]


def test_images_are_padded_to_a_larger_multiple_that_the_backbone_names():
    task = build_task(TASKS["mask"], *OWN, "+task.network.multiple=64").eval()
    assert len(task({"image": [torch.rand(3, 70, 90)]})[0]["boxes"]) == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "+task.network._target_=torch.nn.Flatten",
            "finest first. H and W are any multiples of 32",
        ),
        ("task.model.backbone=convnxt_tiny", "Did you mean 'convnext_tiny'"),
        ("task.model.backbone=convnext_tiny.nothing", "Invalid pretrained tag"),
        ("task.model.backbone='hf-hub:timm/resnet18.a1_in1k'", "is not a model of timm"),
    ],
)
def test_a_backbone_that_cannot_serve_is_refused(override, message, capsys):
    assert message in refusal(capsys, TASKS["mask"], *SMALL, *BRIEF, override)


def test_a_timm_model_without_feature_maps_is_refused(monkeypatch):
    def create_model(*args, **kwargs):  # as older releases of timm do for some models
        raise RuntimeError("features_only not implemented for this model.")

    monkeypatch.setattr(timm, "create_model", create_model)
    with pytest.raises(UserError, match=r"test_resnet: timm gives no feature maps of it \(feat"):
        build_task(TASKS["mask"], "task.model.backbone=test_resnet")


def from_file(name, *overrides):
    """Return a whole timm model, and a task whose backbone has loaded its weights."""
    whole = timm.create_model(name).eval()
    torch.save(whole.state_dict(), "whole.pth")
    backbone = (f"task.model.backbone={name}", "task.model.backbone_weights=whole.pth")
    task = build_task(TASKS["mask"], *SMALL, *backbone, *overrides)
    task.load_pretrained()
    return whole, task


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_mambaout", "test_vit"])
def test_a_timm_backbone_has_its_weights_and_its_own_normalisation(name):
    whole, task = from_file(name)
    config, image = whole.pretrained_cfg, torch.rand(3, 160, 160)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    images = task.eval().model.transform([image])[0].tensors
    torch.testing.assert_close(images[0], (image - mean) / std)
    expected = whole.forward_intermediates(images, indices=1, intermediates_only=True)[0]
    actual = task.model.backbone.body(images)[-1]
    actual = actual.permute(0, 3, 1, 2) if name == "test_mambaout" else actual
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    levels = levels_of(task, torch.rand(1, 3, 64, 96))
    assert [x.shape for x in levels] == [(1, 8, *size) for size in PYRAMID_SIZES]


def test_a_file_of_another_model_is_refused():
    torch.save(timm.create_model("test_resnet").state_dict(), "other.pth")
    backbone = ("task.model.backbone=test_convnext", "task.model.backbone_weights=other.pth")
    with pytest.raises(UserError, match="does not fit the network"):
        build_task(TASKS["mask"], *SMALL, *backbone).load_pretrained()


@pytest.mark.parametrize(
    ("name", "stages", "trained"),
    [
        ("test_resnet", 3, {"layer2", "layer3", "layer4"}),
        ("test_convnext", 2, {"stages_2", "stages_3"}),
        ("test_vit", 3, {"model"}),
        ("test_vit", 0, set()),
    ],
)
def test_a_pretrained_timm_backbone_trains_its_top_stages_and_no_batch_norm(name, stages, trained):
    _, task = from_file(name, f"task.model.trainable_stages={stages}")
    task.train().optimizers("train")
    body = task.model.backbone.body
    names = [name for name, x in body.named_parameters() if x.requires_grad]
    assert {name.split(".")[0] for name in names} == trained
    norms = [x for x in body.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    assert not any(x.training or x.weight.requires_grad for x in norms)


def test_a_timm_model_of_one_size_sees_resized_images_with_a_warning(caplog):
    task = build_task(TASKS["mask"], *SMALL, "task.model.backbone=test_vit_relpos")
    assert "does not take every size" in caplog.text
    assert [x.shape[2:] for x in levels_of(task, torch.rand(1, 3, 64, 96))] == PYRAMID_SIZES


@pytest.mark.learning
def test_timms_published_resnet_downloads_and_equals_the_built_in_one():
    bodies, auto = [], "task.model.backbone_weights=auto"
    for name in ("resnet18", "resnet18.a1_in1k"):
        task = build_task(TASKS["mask"], f"task.model.backbone={name}", auto)
        if task.load_pretrained()["backbone"] != "hf://timm/resnet18.a1_in1k":
            pytest.skip("timm/resnet18.a1_in1k cannot be downloaded")
        bodies.append(task.eval().model.backbone.body)
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(bodies[1](images)[1:], list(bodies[0](images).values()))


@pytest.mark.learning
@pytest.mark.parametrize(
    "network", [OWN, (*SMALL, "task.model.backbone=test_vit")], ids=["own", "vit"]
)
def test_other_backbones_are_diagnosed_and_exported_for_any_size(network):
    pytest.importorskip("onnxruntime")
    run(TASKS["mask"], *network, *BRIEF, "task.mask_pasting=torchvision", folder="run")
    stored = ("checkpoint=run", "trust_code=true")
    assert run(*stored, "mode=diagnose")["status"] == "finished"
    log = (run(*stored, "mode=export", "export.format=onnx")["folder"] / "run.log").read_text()
    assert "takes any image size" in log and "Nothing was detected" not in log


@pytest.mark.learning
def test_an_own_backbone_compiles():
    options = (TASKS["mask"], *OWN, *BRIEF, "precision=fp32", "trainer.log_every=1")
    extra = "+task.extra_losses.energy._target_=mine.energy"
    eager, compiled = run(*options, extra), run(*options, extra, "trainer.compile=true")
    log = (compiled["folder"] / "run.log").read_text()
    assert "Compiling model.backbone.dynamic_forward" in log and "compile is off" not in log
    losses = [
        [x["loss/energy"] for x in read_metrics(summary["folder"]) if "loss/energy" in x]
        for summary in (eager, compiled)
    ]
    assert losses[0] and losses[1] == pytest.approx(losses[0], rel=1e-3)


def augmented(head, augment, content=None):
    """Return the first scene of `small_coco` after a transform. Its square is white."""
    files = write_coco(content or small_coco())
    image = torch.zeros(3, 40, 60)
    image[:, 5:15, 10:30] = 1
    write_png(Path("images/p70.png"), image)
    options = (*files, *OWN, "data.short_sides=[40]", "data.flip=false", f"+task.augment={augment}")
    samples = build_task(TASKS[head], *options).train_data("train")
    samples = pickle.loads(pickle.dumps(samples))  # as for a spawned worker
    scenes = [samples[index] for index in range(len(samples))]
    return max(scenes, key=lambda x: x["dropped_objects"] + len(x["target"]["boxes"]))


def test_image_boxes_and_masks_move_together():
    sample = augmented("mask", f"{{_target_:{V2}.Pad,padding:[3,7,0,0]}}")
    assert sample["target"]["boxes"].tolist() == [[13, 12, 33, 22], [53, 7, 58, 47]]
    assert torch.equal(sample["target"]["masks"][0], sample["image"][0].to(torch.uint8))
    assert sample["target"]["masks"][0].sum() == 200 and sample["dropped_objects"] == 0


@pytest.mark.parametrize("head", TASKS)
def test_an_object_that_a_crop_removes_is_dropped_and_counted(head):
    sample = augmented(head, "{_target_:mine.right_part}")
    assert sample["dropped_objects"] == 1
    assert sample["target"]["boxes"].tolist() == [[18, 0, 23, 40]]
    assert {len(values) for values in sample["target"].values()} == {1}
    if head == "keypoint":  # they lay in the part that is cut off
        assert not sample["target"]["keypoints"].any()


@pytest.mark.parametrize(
    ("flips", "expected"),
    [
        (["Horizontal"], [[40, 6, 2], [0, 0, 0], [32, 14, 1]]),
        (["Vertical"], [[20, 34, 2], [0, 0, 0], [28, 26, 1]]),
        (["Horizontal", "Vertical"], [[40, 34, 2], [32, 26, 1], [0, 0, 0]]),
    ],
)
def test_a_mirror_image_swaps_left_and_right_keypoints(flips, expected):
    transforms = ",".join(f"{{_target_:{V2}.Random{flip}Flip,p:1}}" for flip in flips)
    sample = augmented("keypoint", f"{{_target_:{V2}.Compose,transforms:[{transforms}]}}")
    assert sample["target"]["keypoints"][0].tolist() == expected


def test_transforms_that_would_mix_keypoints_up_are_refused_at_the_start():
    content = small_coco()
    for category in content["categories"]:
        category["keypoints"] = ["tip", "left_fin", "tail"]
    with pytest.raises(UserError, match="not every keypoint has a partner"):
        augmented("keypoint", f"{{_target_:{V2}.RandomHorizontalFlip}}", content)
    with pytest.raises(UserError, match="leave out SanitizeBoundingBoxes"):
        augmented("keypoint", f"{{_target_:{V2}.SanitizeBoundingBoxes}}")
    assert augmented("mask", f"{{_target_:{V2}.SanitizeBoundingBoxes}}")["dropped_objects"] == 0
