import pytest

from amp_zoo.networks.imagenet import timm_source
from amp_zoo.networks.weights import find_weights
from tests.helpers import run

pytestmark = pytest.mark.learning


def downloaded(source):
    if find_weights("auto", "weights", source).tensors is None:
        pytest.skip(f"{source} cannot be downloaded")
    return source


def test_vggs_features_alone_teach_a_sharp_image():
    source = downloaded(timm_source("vgg16", "tv_in1k"))
    summary = run("experiment=vgg_autoencoder")
    assert summary["pretrained"]["features"] == source
    # It starts at 0.16. PSNR is no test here, as a run finds the right colours only by chance.
    assert summary["metrics"]["ssim"] > 0.85


def test_pretrained_features_denoise_cocos_photos(real_data):
    source = downloaded(timm_source("resnet18"))
    root = real_data / "coco"
    folders = (f"data.root='{root}/train2017'", f"data.val_root='{root}/val2017'")
    summary = run("experiment=coco_denoise", *folders)
    assert summary["pretrained"] == {"encoder": source, "features": source}
    metrics = summary["metrics"]
    assert metrics["psnr"] > metrics["input_psnr"] + 4
    assert metrics["ssim"] > metrics["input_ssim"] + 0.3
