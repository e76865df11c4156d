"""A user's network, loss terms and augmentation, and smp's other architectures."""

import shlex
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F

import amp_zoo
from amp_zoo.cli.main import main
from amp_zoo.data.images import read_image, to_uint8, write_png
from amp_zoo.engine.support.seeding import seed_generators
from amp_zoo.errors import UserError
from amp_zoo.tasks.perceptual.config import ModelConfig
from tests.helpers import assert_identical, build_task, read_metrics, read_summary, refusal, run

V2 = "torchvision.transforms.v2"
MINE = """\
    import torch
    from torch import nn

    class Net(nn.Module):
        keep_fp32 = ["head"]

        def __init__(self, width=4, stride=2, multiple=None):
            super().__init__()
            self.down = nn.Conv2d(3, width, stride, stride)
            self.norm = nn.BatchNorm2d(width)
            self.head = nn.ConvTranspose2d(width, 3, stride, stride)
            if multiple:
                self.size_multiple = multiple

        def forward(self, images):
            return self.head(self.norm(self.down(images)).relu()).sigmoid()

    class Edges(nn.Conv2d):
        def __init__(self):
            super().__init__(3, 2, 3)

        def forward(self, prediction, target):
            edges = super().forward(prediction - target)
            assert edges.dtype == torch.float32
            return edges.abs().mean()

    def blank_input(image, target):
        return image.zero_(), target
"""
PIXELS = ("task=perceptual", "task.loss.feature_weight=0")
NETWORK = (*PIXELS, "+task.network._target_=mine.Net")
EDGES = ("+task.extra_losses.edges._target_=mine.Edges", "+task.extra_losses.edges.loss_weight=0.5")
JITTER = f"+task.augment._target_={V2}.RandomPhotometricDistort"
BRIEF = ("trainer.steps=4", "data.val_samples=1", "precision.initial_scale=256")
ALL = (*NETWORK, "+task.network.width=6", *EDGES, JITTER, *BRIEF)


@pytest.fixture(autouse=True)
def mine(write_mine):
    write_mine(MINE)


def test_all_three_parts_train_and_the_stored_run_opens_only_with_trust(capsys):
    summary = run(*ALL, "trainer.freeze=[model.net.down]", folder="run")
    printed = capsys.readouterr().out
    assert summary["keep_fp32"] == ["loss.gram", "model.net.head", "own_terms"]
    assert summary["skipped_steps"] == 0 and "network" in summary["pretrained"]
    assert any(line.get("loss/edges", 0) > 0 for line in read_metrics("run"))

    image = torch.randint(256, (3, 21, 34), dtype=torch.uint8)
    write_png(Path("image.png"), image)
    uses = [["mode=evaluate"], ["mode=export"], ["mode=predict", "input=image.png"]]
    for arguments in [*([*use, "checkpoint=run"] for use in uses), ["resume=run"]]:
        assert "'task.network._target_=mine.Net'" in refusal(capsys, *arguments)
    with pytest.raises(UserError, match="trust_code=True"):
        amp_zoo.load("run")

    steps = [x.split("-m amp_zoo ")[1] for x in printed.splitlines() if "-m amp_zoo " in x]
    assert len(steps) == 2
    for number, step in enumerate(steps):
        assert main([*shlex.split(step), f"output_dir=step{number}"]) == 0
    model = amp_zoo.load("run", trust_code=True)
    assert type(model.network) is sys.modules["mine"].Net
    exported = torch.load("step1/weights.pth", weights_only=True)
    assert_identical(exported, dict(model.network.state_dict()))
    run(*uses[2], "checkpoint=run", "trust_code=true", folder="predicted")
    written = read_image(Path("predicted/predictions/image.png"))
    assert torch.equal(written, to_uint8(model.predict(image)))


def test_a_run_with_all_three_parts_resumes_exactly_whatever_the_workers():
    constant = ("task.schedule.name=constant", "task.freeze_statistics_from=1")
    whole = run(*ALL, *constant, "trainer.workers=1")
    run(*ALL, *constant, "trainer.steps=2", folder="run")
    assert main(["resume=run", "trust_code=true", "trainer.steps=4"]) == 0
    assert read_summary("run")["weights_sha256"] == whole["weights_sha256"]
    assert run(*ALL[:-4], *BRIEF, *constant)["batches_sha256"] != whole["batches_sha256"]


def test_a_module_beside_the_config_dir_is_found(write_mine, tmp_path):
    Path("mine.py").unlink()
    write_mine(MINE, tmp_path / "configs")
    assert main(["--config-dir", "configs", *NETWORK, *BRIEF, "output_dir=run"]) == 0


def test_the_network_gets_the_images_as_they_are_padded_to_its_multiple():
    task = build_task(*NETWORK, "+task.network.stride=3", "+task.network.multiple=3").eval()
    image = torch.rand(1, 3, 7, 11)
    expected = task.model.net(F.pad(image, [0, 1, 0, 2], "replicate"))[..., :7, :11]
    assert_identical(task({"image": image}), expected)


def test_the_extra_term_is_weighted_and_gets_the_prediction_and_the_target():
    task = build_task(*NETWORK, *EDGES).eval()
    batch = {"image": torch.rand(1, 3, 8, 8), "target": torch.rand(1, 3, 8, 8)}
    term = task.own_terms.edges
    expected = 0.5 * F.conv2d(task(batch) - batch["target"], term.weight, term.bias).abs().mean()
    assert_identical(task.compute_losses(batch)["edges"], expected)
    without = build_task(*NETWORK, *EDGES, "++task.extra_losses.edges=null")
    assert set(without.compute_losses(batch)) == {"pixel"}


def test_outputs_outside_the_range_get_a_warning_and_are_clamped_except_in_training(caplog):
    network = "+task.network={_target_:torch.nn.BatchNorm2d,num_features:3,eps:0.01}"
    task, batch = build_task(*PIXELS, network), {"image": 3 * torch.rand(1, 3, 32, 32)}
    task.load_pretrained()
    assert "should return values" not in caplog.text
    assert task.eval()(batch).max() == 1 and task.train()(batch).max() > 1
    convolution = "+task.network={_target_:torch.nn.Conv2d,_args_:[3,3,1]}"
    build_task(*PIXELS, convolution).load_pretrained()
    assert "should return values in [0, 1], and began with -" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+task.network.stride=64"], "size_multiple can change. Given a tensor (2, 3, 96, 160), "),
        (["+task.network.multiple=0.5"], "size_multiple must be 1 or more"),
        (["task.keep_fp32=[model.net.haed]"], "'model.net.haed' matches no module"),
        (["+task.extra_losses.pixel._target_=mine.Edges"], "'pixel' is taken"),
        (["+task.extra_losses.x._target_=torch.nn.ReLU"], "a term takes (prediction, target)"),
        ([f"+task.augment._target_={V2}.Grayscale"], "returned [a tensor (1, 64, 64)"),
        ([f"+task.augment={{_target_:{V2}.Normalize,mean:[0.5],std:[0.2]}}"], "from -2.5 to 2.5"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused(overrides, message, capsys):
    assert message in refusal(capsys, *NETWORK, *BRIEF, *overrides)


def first_batch(*overrides):
    task = build_task(*NETWORK, *overrides)
    samples = task.train_data("train")
    seed_generators(0)
    return task.after_transfer(task.collate([samples[2]]))


def test_the_transform_moves_image_and_target_alike_or_changes_one_alone():
    plain = first_batch()
    flipped = first_batch(f"+task.augment={{_target_:{V2}.RandomVerticalFlip,p:1}}")
    assert_identical(flipped, {name: images.flip(-2) for name, images in plain.items()})
    blank = first_batch("+task.augment._target_=mine.blank_input")
    assert not blank["image"].any() and torch.equal(blank["target"], plain["target"])
    smaller = first_batch(f"+task.augment={{_target_:{V2}.CenterCrop,size:40}}")
    assert smaller["image"].shape == plain["image"].shape


@pytest.mark.learning
def test_an_own_network_is_diagnosed_compiled_exported_and_trained_on_two_ranks():
    eager = run(*ALL, "precision=fp32", folder="run")
    compiled = run(*ALL, "precision=fp32", "trainer.compile=true")
    assert "compile is off" not in (compiled["folder"] / "run.log").read_text()
    assert compiled["metrics"]["psnr"] == pytest.approx(eager["metrics"]["psnr"], abs=0.01)
    stored = ("checkpoint=run", "trust_code=true")
    diagnosed = run(*stored, "mode=diagnose", "precision=amp")["folder"]
    assert any("model.net.head" in x.read_text() for x in diagnosed.glob("modules.*"))
    exported = run(*stored, "mode=export", "export.format=pt2")["folder"]
    image, original = torch.rand(3, 75, 41), amp_zoo.load("run", trust_code=True)
    actual = torch.export.load(exported / "model.pt2").module()(image)
    torch.testing.assert_close(actual, original.predict(image))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    command = [sys.executable, *torchrun, "-m", "amp_zoo", *ALL, "device=cpu", "output_dir=two"]
    subprocess.run(command, check=True)
    assert read_summary("two")["ranks"] == 2


def test_every_architecture_of_smp_is_a_choice():
    choices = typing.get_args(ModelConfig.model_fields["architecture"].annotation)
    assert set(choices) == set(smp.MODEL_ARCHITECTURES_MAPPING)


@pytest.mark.parametrize(
    ("architecture", "encoder"),
    [
        ("pan", "resnet18"),
        *(
            pytest.param(*pair, marks=pytest.mark.learning)
            for pair in [
                *((name, "resnet18") for name in ("pspnet", "deeplabv3", "upernet", "segformer")),
                ("dpt", "tu-test_vit"),
                ("fpn", "tu-swin_tiny_patch4_window7_224"),
            ]
        ),
    ],
)
def test_other_architectures_train_and_keep_any_size(architecture, encoder):
    model = (f"task.model.architecture={architecture}", f"task.model.encoder={encoder}")
    task = build_task(*PIXELS, *model)
    images = torch.rand(2, 3, 37, 5)
    task.compute_losses({"image": images, "target": images})["pixel"].backward()
    assert next(task.model.net.encoder.parameters()).grad.any()
    assert task.eval()({"image": images[:1]}).shape == (1, 3, 37, 5)
    assert task.get_submodule(task.keep_fp32[0])


@pytest.mark.parametrize(
    ("architecture", "encoder", "message"),
    [
        ("dpt", "resnet18", "dpt cannot take task.model.encoder=resnet18: Only Timm"),
        ("unet", "tu-test_vit", "unet cannot take task.model.encoder=tu-test_vit: Unsupported"),
        ("fpn", "tu-test_maxvit", "fpn must keep the image's size with it"),
        ("unet", "tu-resnet-18", "Did you mean 'tu-resnet18'"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(architecture, encoder, message, capsys):
    model = (f"task.model.architecture={architecture}", f"task.model.encoder={encoder}")
    assert message in refusal(capsys, *PIXELS, *BRIEF, *model)


def test_a_file_of_a_timm_model_whose_layers_timm_renames_loads():
    whole = timm.create_model("test_convnext")
    torch.save(whole.state_dict(), "whole.pth")
    task = build_task(
        *PIXELS, "task.model.encoder=tu-test_convnext", "task.model.weights=whole.pth"
    )
    task.load_pretrained()
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(task.model.net.encoder(images)[-1], whole.forward_features(images))
