import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torchvision.models import vgg
from torchvision.transforms.functional import normalize

import amp_zoo
from amp_zoo.errors import UserError
from amp_zoo.tasks.perceptual.features import FeatureNetwork
from amp_zoo.tasks.perceptual.losses import PerceptualLoss
from tests.helpers import assert_identical, build_task, job

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def config(*overrides):
    return job("task=perceptual", *(f"task.loss.{x}" for x in overrides)).task_config.loss


def stock_vgg(layout="D"):
    features = vgg.make_layers(vgg.cfgs[layout])
    for layer in features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return features


@pytest.mark.parametrize(
    ("distance", "reference"), [("l1", F.l1_loss), ("smooth_l1", F.smooth_l1_loss)]
)
@pytest.mark.parametrize(
    ("network", "layout", "cuts"), [("vgg16", "D", [4, 9, 16, 23]), ("vgg19", "E", [4, 9, 18, 27])]
)
def test_terms_equal_a_direct_computation_on_torchvisions_vgg(
    network, layout, cuts, distance, reference
):
    stock = stock_vgg(layout)
    tensors = stock.state_dict(prefix="features.") | {"classifier.0.bias": torch.zeros(9)}
    torch.save(tensors, "vgg.pth")
    weights = ["weights=vgg.pth", "feature_weight=2", "style_weight=3", "pixel_weight=4"]
    loss = PerceptualLoss(config(f"network={network}", f"distance={distance}", *weights))
    assert loss.features.load_pretrained().endswith("vgg.pth")

    def gram(x):
        return torch.einsum("nchw,ndhw->ncd", x, x) / x[0].numel()

    images = torch.rand(2, 2, 3, 32, 32)
    features = [[stock[:cut](normalize(x, MEAN, STD)) for x in images] for cut in cuts]
    expected = {
        "feature": 2 * sum(reference(*pair) for pair in features),
        "style": 3 * sum(reference(*map(gram, pair)) for pair in features),
        "pixel": 4 * reference(*images),
    }
    torch.testing.assert_close(loss(*images), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("features_only", [False, True])
def test_timms_key_layouts_load(features_only):
    with torch.device("meta"):
        names = timm.create_model("vgg16", features_only=features_only).state_dict()
    tensors = {k: torch.randn(v.shape) for k, v in names.items() if k.startswith("features")}
    safetensors.torch.save_file(tensors, "vgg.safetensors")
    network = FeatureNetwork(config("weights=vgg.safetensors"))
    network.load_pretrained()
    assert_identical(
        [x.data.contiguous() for x in network.parameters()], list(tensors.values())[:20]
    )


def test_vgg19s_weights_are_refused_for_vgg16():
    torch.save(stock_vgg("E").state_dict(), "vgg19.pth")
    with pytest.raises(UserError, match="does not fit"):
        FeatureNetwork(config("weights=vgg19.pth")).load_pretrained()


@pytest.mark.parametrize("network", ["vgg16", "resnet18"])
def test_the_feature_network_is_frozen_and_the_target_gets_no_gradient(network):
    loss = PerceptualLoss(config(f"network={network}", "pixel_weight=0")).train()
    before = {name: x.clone() for name, x in loss.state_dict().items()}
    prediction, target = (torch.rand(2, 3, 32, 32, requires_grad=True) for _ in range(2))
    loss(prediction, target)["feature"].backward()
    assert prediction.grad.abs().sum() > 0
    assert all(x.grad is None for x in [target, *loss.parameters()])
    assert_identical(loss.state_dict(), before)


def test_only_the_chosen_layers_are_built_and_a_wrong_one_is_named():
    network = FeatureNetwork(config("layers=[relu2_1]", "resize=48"))
    assert len(network.layers) == 7
    assert [x.shape for x in network(torch.rand(1, 3, 32, 40))] == [(1, 128, 24, 24)]
    with pytest.raises(UserError, match="relu1_3 is not a choice"):
        FeatureNetwork(config("layers=[relu1_3]"))


def test_the_gram_matrix_overflows_fp16_but_for_the_tasks_fp32_set():
    task, features = build_task("task=perceptual"), torch.full((1, 2, 224, 224), 2.0).half()
    assert "loss.gram" in task.keep_fp32
    for kept, expected in (([], float("inf")), (["loss.gram"], 2.0)):
        with amp_zoo.autocast(task, keep_fp32=kept):
            assert task.loss.gram(features).flatten().tolist() == [expected] * 4


@pytest.mark.parametrize("resize", [[], ["task.loss.resize=224"]], ids=["as it is", "resized"])
def test_the_vgg_autoencoders_loss_is_smooth_l1_of_vgg16s_features_and_nothing_else(resize):
    stock = stock_vgg()
    torch.save(stock.state_dict(prefix="features."), "vgg.pth")
    recipe = job("experiment=vgg_autoencoder", "task.loss.weights=vgg.pth", *resize).task_config
    loss = PerceptualLoss(recipe.loss)
    loss.features.load_pretrained()
    images = torch.rand(2, 1, 3, 40, 56)
    x = normalize(images[:, 0], MEAN, STD)
    if resize:
        x = F.interpolate(x, (224, 224), mode="bilinear")
    expected = 0
    for start, stop in [(0, 4), (4, 9), (9, 16), (16, 23)]:
        x = stock[start:stop](x).detach()
        expected += F.smooth_l1_loss(*x)
    torch.testing.assert_close(loss(*images), {"feature": expected}, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("recipe", ["vgg_autoencoder", "coco_denoise"])
def test_a_recipe_about_pretrained_features_never_falls_back_to_random_ones(recipe):
    features = FeatureNetwork(job(f"experiment={recipe}").task_config.loss)
    with pytest.raises(UserError, match=r"task.loss.weights=pretrained: cannot fetch"):
        features.load_pretrained()
