import pytest

from amp_zoo.networks.imagenet import timm_source
from amp_zoo.networks.weights import find_weights
from tests.helpers import run

pytestmark = pytest.mark.learning


def test_pretrained_features_denoise_cocos_photos(real_data):
    source = timm_source("resnet18")
    if find_weights("auto", "weights", source).tensors is None:
        pytest.skip(f"{source} cannot be downloaded")
    root = real_data / "coco"
    folders = (f"data.root='{root}/train2017'", f"data.val_root='{root}/val2017'")
    summary = run("experiment=coco_denoise", *folders)
    assert summary["pretrained"] == {"encoder": source, "features": source}
    metrics = summary["metrics"]
    assert metrics["psnr"] > metrics["input_psnr"] + 4
    assert metrics["ssim"] > metrics["input_ssim"] + 0.3
