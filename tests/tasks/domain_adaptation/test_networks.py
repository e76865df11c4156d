"""DINOv2 against transformers', and `gta5_cityscapes` against what the reference trains with."""

import pytest
import safetensors.torch
import torch
from torch import nn

from amp_zoo.engine.task import Progress
from amp_zoo.errors import UserError
from amp_zoo.networks import dinov2
from amp_zoo.settings import parse, remove
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig
from amp_zoo.tasks.domain_adaptation.model import Segmenter
from tests.helpers import assert_identical, build_task, job, read_checkpoint, run
from tests.tasks.domain_adaptation import parts

SMALL = ["task=domain_adaptation", "data.size=[48,64]", "data.crop=[48,48]", "data.val_samples=1"]
OWN_PARTS = ("network", "extra_losses", "augment")
PAPER = ["experiment=gta5_cityscapes", "data=streets"]


@pytest.fixture
def tiny_dinov2(monkeypatch):
    monkeypatch.setitem(dinov2._WIDTHS_AND_DEPTHS, "small", (64, 2))


def assert_agrees(backbone, reference):
    images = torch.randn(2, 3, 42, 70)
    with torch.no_grad():
        expected = reference.eval()(images).last_hidden_state[:, 1:]
        actual = backbone.eval()(images).flatten(2).transpose(1, 2)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.learning
def test_dinov2_with_the_published_weights_computes_what_transformers_does():
    transformers = pytest.importorskip("transformers")
    backbone = dinov2.Dinov2("small")
    assert backbone.load_weights("pretrained", "weights") == "hf://facebook/dinov2-small"
    assert_agrees(backbone, transformers.Dinov2Model.from_pretrained("facebook/dinov2-small"))


def test_dinov2_takes_a_file_with_timms_keys_and_refuses_another_networks(tiny_dinov2):
    first, second = (dinov2.Dinov2("small") for _ in range(2))
    safetensors.torch.save_file(first.state_dict(), "timm.safetensors")
    second.load_weights("timm.safetensors", "weights")
    assert_identical(second.state_dict(), first.state_dict())
    torch.save(parts.Tiny(2).state_dict(), "other.pth")
    with pytest.raises(UserError, match="does not fit"):
        second.load_weights("other.pth", "weights")


@pytest.mark.parametrize("is_frozen", [True, False])
def test_dinov2_trains_frozen_or_tuned(is_frozen, tiny_dinov2):
    folder = run(
        *(*SMALL, "task.model.name=dinov2_small", "task.model.weights=random"),
        *("task.stages=[warmup,distil1]", "trainer.steps=2", "trainer.batch_size=1"),
        *("precision.initial_scale=16", f"trainer.freeze=[{'student.backbone' * is_frozen}]"),
    )["folder"]
    weights = read_checkpoint(folder)["model"]
    for name, stays in [("backbone.blocks.0.attn.qkv", is_frozen), ("classifier", False)]:
        trained, initial = (weights[f"{x}.{name}.weight"] for x in ("student", "teacher"))
        assert torch.equal(trained, initial) == stays


def test_deeplabv2_has_the_references_geometry_and_takes_torchvisions_weights():
    with torch.device("meta"):
        network, plain = Segmenter("deeplabv2", 19), Segmenter("resnet101", 19)
        assert network(torch.empty(1, 3, 512, 896)).logits.shape == (1, 19, 65, 113)
    shapes = [{k: x.shape for k, x in net.named_parameters()} for net in (network, plain)]
    assert shapes[0] == shapes[1]
    backbone = network.backbone
    for stage, rate in [(backbone.layer2, 1), (backbone.layer3, 2), (backbone.layer4, 4)]:
        assert {(x.conv2.dilation, x.conv2.stride) for x in stage} == {((rate, rate), (1, 1))}
    assert backbone.layer2[0].conv1.stride == (2, 2)


@pytest.mark.learning
def test_deeplabv2s_head_starts_at_a_deviation_of_a_hundredth():
    network = Segmenter("deeplabv2", 19)
    for layer in (*(x[0] for x in network.head.branches), network.head.mix[1], network.classifier):
        assert layer.weight.std().item() == pytest.approx(0.01, rel=0.05)


def test_the_papers_recipe_has_the_references_effective_rates():
    with torch.device("meta"):
        task = build_task(*PAPER, "task.model.name=resnet18").to_empty(device="cpu")
    norms = [x for x in task.student.modules() if isinstance(x, nn.BatchNorm2d)]
    rates = {"warmup": (7.5e-4, 2.5e-3), "stage1": (1e-4, 1e-4), "distil1": (1.8e-3, 6e-3)}
    affine = {parameter for norm in norms for parameter in norm.parameters()}
    for stage, expected in rates.items():
        groups = task.optimizers(stage)["student"].param_groups
        assert [group["lr"] for group in groups] == pytest.approx(expected)
        held = set(task.student.parameters()) - {x for group in groups for x in group["params"]}
        assert held == (affine if stage == "warmup" else set())


def test_the_references_discriminator_sees_full_resolution():
    task = build_task(*SMALL[1:], *PAPER, f"+task.network._target_={parts.__name__}.Tiny")
    assert [type(x) for x in task.discriminator[1::2]] == [*[nn.ReLU] * 3, nn.LeakyReLU]
    seen = []
    task.discriminator.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape))
    batch = task.after_transfer(task.collate([task.train_data("warmup")[0]]))
    list(task.losses(batch, Progress(0, "warmup", 0, 9)))
    assert seen == [(1, 6, 48, 48)] * 3


def test_a_yaml_file_without_the_later_keys_means_what_the_defaults_do():
    config = job("task=domain_adaptation").task_config
    values = config.model_dump()
    for key in ("discriminator", "architecture", "encoder"):
        assert remove(values, f"model.{key}")
    for key in ("warmup.train_scale_and_shift", "balance_pseudo_labels", *OWN_PARTS):
        assert remove(values, key)
    assert parse(AdaptationConfig, values) == config
