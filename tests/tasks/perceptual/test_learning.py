import pytest

from amp_zoo.networks.imagenet import timm_source
from amp_zoo.networks.weights import find_weights
from tests.helpers import run

pytestmark = pytest.mark.learning


def downloaded(source):
    if find_weights("auto", "weights", source).tensors is None:
        pytest.skip(f"{source} cannot be downloaded")
    return source


@pytest.mark.parametrize("precision", ["fp32", "amp"])
def test_vggs_features_alone_teach_a_sharp_image_in_the_right_colours(precision):
    source = downloaded(timm_source("vgg16", "tv_in1k"))
    summary = run("experiment=vgg_autoencoder", f"precision={precision}")
    assert summary["pretrained"]["features"] == source
    metrics = summary["metrics"]
    assert metrics["ssim"] > 0.85
    # With one axis of colour, these are about 22 and −0.26.
    assert metrics["psnr"] > 29 and abs(metrics["saturation_shift"]) < 0.05


def test_pretrained_features_denoise_cocos_photos(real_data):
    source = downloaded(timm_source("resnet18"))
    root = real_data / "coco"
    folders = (f"data.root='{root}/train2017'", f"data.val_root='{root}/val2017'")
    summary = run("experiment=coco_denoise", *folders)
    assert summary["pretrained"] == {"encoder": source, "features": source}
    metrics = summary["metrics"]
    assert metrics["psnr"] > metrics["input_psnr"] + 4
    assert metrics["ssim"] > metrics["input_ssim"] + 0.3
