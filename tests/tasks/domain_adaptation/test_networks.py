"""DINOv2 against transformers', and `gta5_cityscapes` against what the reference trains with."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from amp_zoo.engine.options.modules import matching
from amp_zoo.engine.task_types import Progress
from amp_zoo.errors import UserError
from amp_zoo.networks import dinov2
from amp_zoo.settings.schema import parse
from amp_zoo.settings.trees import remove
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


def random_published_weights(width, depth):
    """Return random tensors under the names and shapes of facebook/dinov2's files."""
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 1 + 37 * 37, width),
    }
    for block in (f"encoder.layer.{n}" for n in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
        layers[f"{block}.mlp.fc1"] = (4 * width, width)
        layers[f"{block}.mlp.fc2"] = (width, 4 * width)
        for n in (1, 2):
            layers[f"{block}.norm{n}"] = shapes[f"{block}.layer_scale{n}.lambda1"] = (width,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: torch.randn(shape) / 4 for name, shape in shapes.items()}


def dinov2_by_hand(weights, image, depth):
    """Return the patch features (h·w, C) of one image, with a single attention head."""

    def weight_and_bias(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def linear(name, x):
        return F.linear(x, *weight_and_bias(name))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], *weight_and_bias(name), eps=1e-6)

    patches = F.conv2d(image, *weight_and_bias("embeddings.patch_embeddings.projection"), stride=14)
    positions = weights["embeddings.position_embeddings"][0]
    grid = positions[1:].T.reshape(1, -1, 37, 37)
    patches = patches + F.interpolate(grid, patches.shape[-2:], mode="bicubic")[0]
    x = torch.cat([weights["embeddings.cls_token"][0] + positions[0], patches.flatten(1).T])
    for block in (f"encoder.layer.{n}" for n in range(depth)):
        query, key, value = (
            linear(f"{block}.attention.attention.{name}", norm(f"{block}.norm1", x))
            for name in ("query", "key", "value")
        )
        attended = (query @ key.T / key.shape[1] ** 0.5).softmax(1) @ value
        attended = linear(f"{block}.attention.output.dense", attended)
        x = x + weights[f"{block}.layer_scale1.lambda1"] * attended
        hidden = F.gelu(linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x)))
        x = x + weights[f"{block}.layer_scale2.lambda1"] * linear(f"{block}.mlp.fc2", hidden)
    return norm("layernorm", x)[1:]


def test_dinov2_with_transformers_keys_computes_what_a_hand_written_one_does(tiny_dinov2):
    torch.manual_seed(0)
    weights, image = random_published_weights(width=64, depth=2), torch.randn(3, 42, 70) / 8
    safetensors.torch.save_file(weights, "published.safetensors")
    backbone = dinov2.Dinov2("small").eval()
    backbone.load_weights("published.safetensors", "weights")
    actual = backbone(image[None])[0].flatten(1).T
    torch.testing.assert_close(actual, dinov2_by_hand(weights, image, 2), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["name=resnet18"], "student.backbone"),
        (["name=smp", "architecture=fpn", "encoder=mobilenet_v2"], "student.net.encoder"),
    ],
)
def test_model_encoder_names_the_students_backbone(keys, expected):
    task = build_task(*SMALL, *(f"task.model.{key}" for key in keys))
    found = matching(task, dict(task.named_modules()), "model.encoder", "trainer.freeze")
    assert list(found) == [expected]
    assert set(found[expected].parameters()) == set(task.student.backbone_parameters())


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
    images = torch.rand(1, 3, 4, 4)
    assert torch.equal(network.normalise(images), images)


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
