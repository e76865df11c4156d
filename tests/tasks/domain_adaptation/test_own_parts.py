"""A user's network, extra loss terms and augmentation, and smp's networks."""

from pathlib import Path

import pytest
import torch

import amp_zoo
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError
from amp_zoo.tasks.domain_adaptation.data import views
from tests.helpers import assert_identical, build_task, read_checkpoint, read_metrics, run
from tests.tasks.domain_adaptation import parts
from tests.tasks.steps import build_step

SMALL = ["task=domain_adaptation", "data.size=[48,64]", "data.crop=[48,48]", "data.val_samples=2"]
BRIEF = ["trainer.steps=4", "trainer.batch_size=2", "precision.initial_scale=16"]
TINY = f"+task.network._target_={parts.__name__}.Tiny"
EXTRA = f"+task.extra_losses.again._target_={parts.__name__}.plain_cross_entropy"
V2 = "+task.augment._target_=torchvision.transforms.v2."
ROTATE = [f"{V2}RandomRotation", "+task.augment.degrees=[30,30]"]
SMP = ["task.model.name=smp", "task.model.weights=random"]


def random_batch(task, stage):
    torch.manual_seed(0)
    return task.collate([task.train_data(stage)[index] for index in range(2)])


def test_all_three_parts_go_through_every_stage_and_into_a_loaded_model():
    options = ["task.model.restart_weights=random", "task.warmup.adversarial_start=0"]
    options += ["task.stages=[warmup,batch_norm,soft_labels,prototypes,stage1,distil1]"]
    summary = run(*SMALL, *BRIEF, TINY, EXTRA, *ROTATE, *options, "trainer.log_every=1")
    folder = summary["folder"]
    assert (len(summary["stages"]), summary["skipped_steps"]) == (6, 0)
    assert {"*.net.classifier", "own_terms", "loss.*"} < set(summary["keep_fp32"])
    assert sum("loss/again" in line for line in read_metrics(folder)) == 4
    assert "has no BatchNorm" in (folder / "run.log").read_text()

    def weight(checkpoint, network):
        return read_checkpoint(folder, checkpoint)["model"][f"{network}.net.encoder.weight"]

    fresh, restarted = weight("last", "restart"), weight("last", "student")
    assert (restarted - fresh).norm() < 0.01 * (weight("after-stage1", "student") - fresh).norm()
    with pytest.raises(UserError, match="trust_code"):
        amp_zoo.load(folder)
    model = amp_zoo.load(folder, trust_code=True, precision="fp32")
    assert type(model.network) is parts.Tiny
    assert_identical(model.network.encoder.weight, weight("last", "student"))
    image = torch.rand(3, 48, 64)
    logits = torch.nn.functional.interpolate(
        model.network(image[None])[0], (48, 64), mode="bilinear"
    )
    assert torch.equal(model.predict(image), logits[0].argmax(0))


def test_a_network_gets_the_class_count_its_head_the_factor_and_its_copies_its_fp32_set():
    task = build_task(*SMALL, TINY, "+task.network.width=5", "+task.network.returns=dict")
    network = task.student.net
    assert task.prototypes.centres.shape == (6, 5)
    encoder, head = task.optimizers("warmup")["student"].param_groups
    assert encoder["params"] == list(network.encoder.parameters())
    assert (encoder["lr"], head["lr"]) == pytest.approx((5e-4, 15e-4))
    policy = build_step(task, "warmup", "amp", "cpu").policy
    with policy.applied_to(task, task.keep_fp32), policy.autocast():
        for copy in (task.student, task.teacher, task.labeller):
            features, logits = copy(torch.rand(1, 3, 45, 50))
            assert (features.dtype, logits.dtype) == (torch.float16, torch.float32)

    torch.save(parts.Tiny(6, 5).state_dict(), "mine.pth")
    task.student.load_pretrained(
        task.config.model.model_copy(update={"weights": "mine.pth"}), "weights"
    )
    assert_identical(network.state_dict(), torch.load("mine.pth"))


@pytest.mark.parametrize(
    ("option", "came"),
    [
        ("returns=logits", r"returned a tensor \(2, 6, 12, 12\)"),
        ("returns=swapped", r"returned \[a tensor \(2, 8, 6, 6\)"),
        ("num_classes=4", r"returned \[a tensor \(2, 4, 12, 12\)"),
    ],
)
def test_a_network_that_breaks_the_contract_is_refused(option, came):
    with pytest.raises(UserError, match=rf"task.network: .*logits \(N, 6, h, w\).* {came}"):
        build_task(*SMALL, TINY, f"+task.network.{option}")


def test_the_batch_norm_stage_leaves_no_image_alone_in_its_batch(monkeypatch):
    monkeypatch.setattr("amp_zoo.tasks.domain_adaptation.data.synthetic._EPOCH", 5)
    network = f"+task.network._target_={parts.__name__}.Pooled"
    folder = run(*SMALL, network, "task.stages=batch_norm")["folder"]
    assert read_checkpoint(folder)["model"]["student.net.norm.num_batches_tracked"] == 1


def test_an_extra_term_sees_the_sources_logits_and_labels():
    weight = "+task.extra_losses.again.loss_weight=0.25"
    task = build_task(*SMALL, TINY, EXTRA, weight, *ROTATE)
    batch = task.after_transfer(random_batch(task, "warmup"))
    assert (batch["source_labels"] == 255).any()
    losses = next(task.losses(batch, Progress(0, "warmup", 0, 9))).losses
    torch.testing.assert_close(losses["again"], 0.25 * losses["source"])
    with pytest.raises(UserError, match="'consistency' is taken"):
        build_task(*SMALL, TINY, EXTRA.replace("again", "consistency"))


class Ramps:
    """An image whose red and green are x and y, and whose labels, never 0, are bands of red."""

    def __init__(self, has_labels):
        self.has_labels = has_labels

    def __len__(self):
        return 2

    def __getitem__(self, index):
        y, x = torch.meshgrid(torch.arange(48), torch.arange(64), indexing="ij")
        image = torch.stack([4 * x, 4 * y, 0 * x + 200]).to(torch.uint8)
        return (image, 1 + image[0] // 64) if self.has_labels else image


def ramps_batch(*augment):
    task = build_task(*SMALL, TINY, *augment)
    task.data = type(task.data)(Ramps(True), Ramps(False), Ramps(True))
    return task, task.after_transfer(random_batch(task, "stage1"))


@pytest.mark.parametrize(
    "augment",
    [
        ROTATE,
        [*ROTATE, "+task.augment.fill=255"],
        [f"{V2}RandomVerticalFlip", "+task.augment.p=1"],
        [f"{V2}RandomCrop", "+task.augment.size=[40,30]", "+task.augment.padding=12"],
    ],
    ids=["rotation", "white padding", "flip", "crop"],
)
def test_labels_and_soft_labels_follow_the_augmentation_and_padding_is_ignored(augment):
    task, batch = ramps_batch(*augment)
    image, labels = 255 * batch["source_image"], batch["source_labels"]
    is_pure = (image[:, 2] - 200).abs() < 1  # neither padding, nor blended with it
    assert not (labels == 0).any()
    assert (labels == 1 + image[:, 0].round() // 64)[is_pure].float().mean() > 0.93
    assert (labels[(image[:, 2] < 1) | (image[:, 2] > 254)] == 255).float().mean().nan_to_num(
        1
    ) > 0.99

    # Whatever the teachers compute on the whole image must land where the weak view shows it.
    size = views.quarter_size(batch["weak_image"])
    carried, valid = task.carry(batch["whole_image"], batch["weak_view"], size, "bilinear")
    shown = torch.nn.functional.interpolate(batch["weak_image"], size, mode="bilinear")
    blue = 255 * shown[:, 2]
    is_pure, is_padding = (blue - 200).abs() < 1, (blue < 1) | (blue > 254)
    assert is_pure.any() and valid[is_pure].all()
    assert not valid[is_padding].any()
    assert 255 * (carried - shown).abs().amax(1)[is_pure].max() < 6  # a pixel and a half


def test_the_teachers_see_the_target_as_it_was():
    _, batch = ramps_batch(f"+task.augment._target_={parts.__name__}.invert_in_place")
    blues = [(255 * batch[f"{x}_image"][:, 2]).round().unique().tolist() for x in ("whole", "weak")]
    assert blues == [[200], [55]]


def test_a_transform_that_changes_the_images_range_is_refused():
    with pytest.raises(UserError, match=r"task.augment: .*in uint8 or in \[0, 1\].* to 255"):
        build_task(
            *SMALL,
            TINY,
            f"{V2}ToDtype",
            "+task.augment.dtype={_target_:hydra.utils.get_object,path:torch.float32}",
        )


def test_an_smp_network_is_smps_own_with_the_decoders_output_as_features():
    names = ["task.model.architecture=fpn", "task.model.encoder=mobilenet_v2"]
    student = build_task(*SMALL, *SMP, *names).student.eval()
    images = torch.rand(1, 3, 64, 96)
    features, logits = student(images)
    assert features.shape == (1, student.width, 16, 24)
    student.net.segmentation_head = student.classifier
    assert_identical(logits, student.net(student.normalise(images)))


def test_smps_keys_are_checked():
    with pytest.raises(UserError, match="takes three keys"):
        build_task(*SMALL, "task.model.architecture=fpn")
    with pytest.raises(UserError, match="segformer"):
        build_task(*SMALL, *SMP, "task.model.architecture=segformr", "task.model.encoder=resnet18")


@pytest.mark.learning
@pytest.mark.parametrize(
    "architecture",
    [
        "unet",
        "unetplusplus",
        "manet",
        "linknet",
        "fpn",
        "pspnet",
        "deeplabv3",
        "deeplabv3plus",
        "pan",
        "upernet",
        "segformer",
        "dpt",
    ],
)
def test_each_smp_architecture_takes_a_step_of_stage1(architecture):
    encoder = "tu-vit_tiny_patch16_224" if architecture == "dpt" else "resnet18"
    names = [f"task.model.architecture={architecture}", f"task.model.encoder={encoder}"]
    size = ["data.size=[128,128]", "data.crop=[128,128]"] if architecture == "pan" else []
    task = build_task(*SMALL, *SMP, *names, *size)
    task.prototypes.initialise(torch.randn_like(task.prototypes.centres), torch.ones(6))
    step = build_step(task, "stage1", "amp", "cpu")
    with step.policy.applied_to(task, task.keep_fp32):
        result = step([random_batch(task, "stage1")], Progress(0, "stage1", 20, 100))
    assert result.finite and result.losses["consistency"] > 0


@pytest.mark.learning
@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_a_network_is_resumed_diagnosed_and_exported(format):
    if format == "onnx":
        pytest.importorskip("onnxscript")
    options = [
        *SMALL,
        *BRIEF,
        TINY,
        EXTRA,
        *ROTATE,
        "task.stages=warmup",
        "task.schedule.name=constant",
    ]
    options += ["task.warmup.adversarial_start=0", "trainer.freeze=[student.net.encoder]"]
    whole = run(*options)
    run(*options, "trainer.steps=2", "trainer.workers=1", folder="run")
    resumed = run("resume=run", "trust_code=true", "trainer.steps=4", folder="run")
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    stored = ["checkpoint=run", "trust_code=true"]
    run("mode=diagnose", *stored)
    folder = run("mode=export", *stored, f"export.format={format}")["folder"]
    assert list(Path(folder).glob(f"*.{format}"))
    assert "FIXED SIZE" not in (folder / "run.log").read_text()
