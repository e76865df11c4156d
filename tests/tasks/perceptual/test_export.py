import segmentation_models_pytorch as smp
import torch
from torchvision.transforms.functional import normalize

from amp_zoo.networks.imagenet import MEAN, STD
from tests.tasks.exports import train_and_export


def test_the_exported_unet_predicts_the_trained_image_in_smp_alone():
    task, weights = train_and_export(
        "task=perceptual", "task.loss.feature_weight=0", "data.max_side=64"
    )
    network = smp.Unet(
        "resnet18",
        encoder_weights=None,
        decoder_channels=(32, 32, 32, 32, 16),
        classes=3,
        activation="sigmoid",
    ).eval()
    image = torch.rand(1, 3, 64, 64)
    normalised = normalize(image, MEAN, STD)
    expected = task({"image": image})
    assert not torch.allclose(network(normalised), expected, atol=1e-3)
    network.load_state_dict(weights, strict=True)
    torch.testing.assert_close(network(normalised), expected)
