import copy
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from amp_zoo.data.images import read_image, write_png
from amp_zoo.engine.task_types import Progress
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED
from amp_zoo.tasks.domain_adaptation.model import Segmenter
from amp_zoo.tasks.domain_adaptation.task import DomainAdaptation
from tests.helpers import assert_identical, build_task, read_board, read_checkpoint, refusal, run
from tests.tasks.steps import build_step

TASK = "task=domain_adaptation"
STAGES = ["warmup", "batch_norm", "soft_labels", "prototypes", "stage1", "distil1", "distil2"]
BRIEF = [
    *("trainer.steps=4", "trainer.batch_size=1", "precision.initial_scale=16"),
    *("task.warmup.adversarial_start=0", "data.size=[48,64]", "data.crop=[48,48]"),
]


def write_folders(root):
    for domain in ("source", "target", "validation"):
        for name in "ab":
            labels = torch.randint(3, (1, 5, 6), dtype=torch.uint8)
            labels = labels.repeat_interleave(10, 1).repeat_interleave(10, 2)
            write_png(root / domain / f"labels/{name}.png", labels.where(labels < 2, 9))
            write_png(root / domain / f"images/{name}.png", (80 * labels).expand(3, -1, -1))
    names = ["data.class_names=[dark,light,unseen]", "data.ignore_index=9"]
    return [TASK, "data=label_folders", f"data.root={root}", *names, *BRIEF]


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("adaptation")
    overrides = [*write_folders(root / "data"), "trainer.steps=7", "task.model.weights=random"]
    overrides += [f"task.stages=[{','.join(STAGES)}]"]
    overrides += ["task.warmup.share=1", "task.stage1.share=2", "task.distil.share=2"]
    overrides += ["task.model.restart_weights=random", "task.stage1.strong_label_weight=1"]
    yield overrides, run(*overrides, folder=root / "run")
    shutil.rmtree(root)


def test_one_command_runs_every_stage_at_batch_size_1_with_a_class_absent(whole_run):
    _, summary = whole_run
    assert [stage["name"] for stage in summary["stages"]] == STAGES
    assert (summary["steps"], summary["skipped_steps"]) == (7, 0)
    assert summary["stages"][-1]["metrics"] == summary["metrics"]
    stage1 = summary["stages"][4]["metrics"]
    assert {"miou", "iou_dark", "iou_unseen", "raw_label_miou", "rectified_label_miou"} < set(
        stage1
    )
    assert stage1["rectified_labels"] > 0 and stage1["prototype_drift"] > 0
    tags = read_board(summary["folder"]).Tags()
    assert {"raw_and_rectified/sample_0", "picture_found_true/sample_0"} < set(tags["images"])


def test_the_networks_hand_over_from_stage_to_stage(whole_run):
    def network(stage, name):
        model = read_checkpoint(whole_run[1]["folder"], stage)["model"]
        return model[f"{name}.backbone.conv1.weight"]

    warm, rectified = network("after-warmup", "student"), network("after-stage1", "student")
    assert torch.equal(network("after-stage1", "labeller"), warm)
    teacher = network("after-stage1", "teacher")
    assert 0 < (teacher - warm).norm() < 0.05 * (rectified - warm).norm()
    assert torch.equal(network("after-distil1", "labeller"), rectified)
    assert torch.equal(network("last", "labeller"), network("after-distil1", "student"))
    restarted, fresh = network("after-distil1", "student"), network("last", "restart")
    assert (restarted - fresh).norm() < (restarted - rectified).norm()
    assert read_checkpoint(whole_run[1]["folder"])["model"]["student._extra_state"] is True


@pytest.mark.slow
def test_resuming_inside_and_between_stages_is_exact_and_needs_no_target_labels(
    whole_run, monkeypatch
):
    overrides, unbroken = whole_run
    root = unbroken["folder"].parent / "data"
    shutil.rmtree(root / "target/labels")
    # The warm-up has step 0, stage 1 the steps 1 and 2, and the first distillation 3 and 4.
    stops = {("step", 0), ("step", 1), ("step", 2), ("step", 3), ("begin", "prototypes")}

    def stop_once(name, key):
        stock = getattr(DomainAdaptation, name)

        def stopping(self, first, *rest):
            if key(first) in stops:
                stops.remove(key(first))
                os.kill(os.getpid(), signal.SIGTERM)
            return stock(self, first, *rest)

        monkeypatch.setattr(DomainAdaptation, name, stopping)

    stop_once("after_step", lambda progress: ("step", progress.step))
    stop_once("begin_stage", lambda stage: ("begin", stage))
    while stops:
        run(*overrides, folder="run", code=128 + signal.SIGTERM)
    resumed = run("resume=run", folder="run")
    for key in ("weights_sha256", "batches_sha256", "stages", "initial_metrics"):
        assert resumed[key] == unbroken[key]
    shutil.rmtree("run")


@pytest.mark.slow
def test_each_stage_runs_alone_from_a_checkpoint(whole_run, capsys):
    checkpoint = whole_run[1]["folder"] / "checkpoints/after-warmup.pt"
    error = refusal(capsys, f"checkpoint={checkpoint}", "task.stages=stage1")
    assert "stage1 needs soft_labels and prototypes" in error
    for index, stage in enumerate(STAGES[1:6], 1):
        summary = run(f"checkpoint={checkpoint}", f"task.stages={stage}", "trainer.steps=1")
        assert [x["name"] for x in summary["stages"]] == [stage]
        assert summary["steps"] == (stage in ("stage1", "distil1"))
        assert summary["weights_sha256"] != summary["initial_weights_sha256"]
        if stage == "soft_labels":
            assert summary["metrics"] == summary["initial_metrics"]
        checkpoint = (summary["folder"] / "checkpoints/last.pt").rename(f"{index % 2}.pt")
        shutil.rmtree(summary["folder"])


def test_other_restart_weights_are_followed_from_a_checkpoint(whole_run):
    checkpoint = whole_run[1]["folder"] / "checkpoints/after-stage1.pt"
    backbone = Segmenter("resnet18", 3).backbone.state_dict()
    torch.save(backbone, "other.pth")
    options = ["task.stages=distil1", "trainer.steps=1", "task.model.restart_weights=other.pth"]
    summary = run(f"checkpoint={checkpoint}", *options)
    assert summary["facts"]["restart"]["source"].endswith("other.pth")
    student = read_checkpoint(summary["folder"])["model"]["student.backbone.conv1.weight"]
    torch.testing.assert_close(student, backbone["conv1.weight"], atol=1e-3, rtol=0)


def test_predict_and_evaluate_from_a_checkpoint(whole_run):
    checkpoint = f"checkpoint={whole_run[1]['folder']}"
    assert run("mode=evaluate", checkpoint)["metrics"] == whole_run[1]["metrics"]
    write_png(Path("in/street.png"), torch.rand(3, 21, 130))
    folder = run("mode=predict", checkpoint, "input=in")["folder"] / "predictions"
    labels = torch.tensor(np.array(Image.open(folder / "labels/street.png")))
    assert labels.shape == read_image(folder / "overlays/street.png").shape[1:] == (21, 130)
    assert labels.max() < 3


def one_stage(stage, precision, *overrides):
    """A task, a function that takes one step of `stage`, and the policy to take it under."""
    task = build_task(TASK, *BRIEF, *overrides)
    task.prototypes.initialise(torch.randn_like(task.prototypes.centres), torch.ones(6))
    step = build_step(task, stage, precision, "cpu")

    def take(**changes):
        batch = task.after_transfer(task.collate([task.train_data(stage)[0]]))
        batch |= {key: torch.full_like(batch[key], value) for key, value in changes.items()}
        return step([batch], Progress(0, stage, 20, 100))

    return task, take, step.policy.applied_to(task, task.keep_fp32)


@pytest.mark.parametrize("precision", ["fp32", "amp", "amp_bf16", "amp_naive", "half"])
@pytest.mark.parametrize(
    ("stage", "terms"),
    [
        ("warmup", "source adversarial discriminator"),
        ("stage1", "source target_ce reverse_ce regulariser consistency"),
        ("distil1", "source distil_ce distil_kl"),
    ],
)
def test_each_stage_is_finite_in_each_precision_also_with_every_pixel_ignored(
    stage, terms, precision
):
    task, take, applied = one_stage(
        stage, precision, "task.stage1.threshold=1", "task.distil.threshold=1"
    )
    with applied:
        result = take(source_labels=IGNORED)
    assert result.finite
    assert list(result.losses) == terms.split()
    assert all(result.losses[x] == 0 for x in result.losses if x == "source" or x.endswith("_ce"))
    if precision != "half":
        assert (
            task.prototypes.centres.dtype == task.teacher.classifier.weight.dtype == torch.float32
        )


@pytest.mark.parametrize(
    ("stage", "spoiled", "movers"),
    [
        ("warmup", "weak_image", ["discriminator"]),
        ("stage1", "strong_image", ["teacher", "prototypes"]),
    ],
)
def test_a_skipped_step_leaves_teacher_prototypes_and_discriminator_untouched(
    stage, spoiled, movers
):
    def tensors():
        return copy.deepcopy(dict(task.named_parameters()) | dict(task.named_buffers()))

    task, take, applied = one_stage(stage, "amp")
    with applied:
        before = tensors()
        assert not take(**{spoiled: math.inf}).finite
        assert_identical(tensors(), before)
        assert take().finite
    moved = {
        name.split(".")[0] for name, x in tensors().items() if not torch.equal(x, before[name])
    }
    assert moved - {"label_counts"} == {"student", *movers}


def test_the_adversarial_loss_does_not_train_the_discriminator():
    def discriminator_gradient(weight):
        torch.manual_seed(0)
        task, take, applied = one_stage(
            "warmup", "fp32", f"task.warmup.adversarial_weight={weight}"
        )
        with applied:
            take()
        return task.discriminator[0].weight.grad, task.student.classifier.weight.grad

    (weak, weak_student), (strong, strong_student) = map(discriminator_gradient, (0.01, 100))
    assert torch.equal(weak, strong) and not torch.equal(weak_student, strong_student)


@pytest.mark.parametrize(
    ("statistics", "view"), [("source", "source"), ("target", "weak"), ("frozen", None)]
)
def test_batch_norm_statistics_follow_one_view_alone(statistics, view):
    task, take, applied = one_stage("stage1", "fp32", f"task.stage1.statistics={statistics}")
    values, backbone = {"source": 0.1, "weak": 0.6, "strong": 0.9}, task.student.backbone
    expected = torch.zeros(64)
    if view:
        image = task.student.normalise(torch.full((1, 3, 48, 48), values[view]))
        expected = 0.1 * backbone.conv1(image).mean((0, 2, 3))
    with applied:
        take(**{f"{name}_image": value for name, value in values.items()})
    torch.testing.assert_close(backbone.bn1.running_mean, expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full((50, 60), 7, np.uint8), "holds the id 7"),
        (np.zeros((50, 60, 3), np.uint8), "is RGB"),
    ],
)
def test_a_bad_label_map_is_named_before_training(labels, message, capsys, tmp_path):
    overrides = write_folders(tmp_path / "data")
    Image.fromarray(labels).save("data/source/labels/b.png")
    error = refusal(capsys, *overrides)
    assert "b.png" in error and message in error


def test_the_papers_network_has_stride_8_and_256_features():
    with torch.device("meta"):
        features, logits = Segmenter("resnet101", 19)(torch.empty(1, 3, 512, 896))
    assert (features.shape, logits.shape) == ((1, 256, 64, 112), (1, 19, 64, 112))


def lay_out_gta5_and_cityscapes(real_data, root):
    """Cityscapes may not be passed on, so the GTA5 frame stands in for it."""
    shutil.copytree(real_data / "gta5", root / "GTA5")
    for split in ("train", "val"):
        image = root / f"Cityscapes/leftImg8bit/{split}/ulm/ulm_000000_000019_leftImg8bit.png"
        image.parent.mkdir(parents=True)
        shutil.copy(real_data / "gta5/images/00001.png", image)
    ids = torch.tensor(np.array(Image.open(real_data / "gta5/labels/00001.png")))
    write_png(root / "Cityscapes/gtFine/val/ulm/ulm_000000_000019_gtFine_labelIds.png", ids[None])
    return ids


def test_gta5_and_cityscapes_load_in_their_own_layouts(real_data, tmp_path):
    ids = lay_out_gta5_and_cityscapes(real_data, tmp_path)
    data = build_task(TASK, "data=gta5_cityscapes", "data.root=.").data
    for _, labels in (data.source[0], data.validation[0]):
        for raw, label in {7: 0, 11: 2, 23: 10, 21: 8, 0: IGNORED}.items():
            assert labels[ids == raw].unique().tolist() == [label]
    assert data.target[0].shape == (3, 1052, 1914)


@pytest.mark.learning
@pytest.mark.parametrize("precision", ["fp32", "amp"])
def test_the_papers_recipe_takes_two_real_steps_of_each_stage(precision, real_data, tmp_path):
    lay_out_gta5_and_cityscapes(real_data, tmp_path)
    random = ["task.model.weights=random", "task.model.restart_weights=random"]
    small = [
        "data.size=[96,192]",
        "data.crop=[64,112]",
        "trainer.batch_size=2",
        "trainer.workers=0",
    ]
    steps = ["trainer.steps=8", "precision.initial_scale=16", f"precision={precision}"]
    summary = run("experiment=gta5_cityscapes", "data.root=.", *random, *small, *steps)
    assert (summary["steps"], summary["skipped_steps"], len(summary["stages"])) == (8, 0, 6)
    shutil.rmtree(summary["folder"])
