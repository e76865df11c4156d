"""Healthy models of public libraries raise no alarm, and leave nothing unchecked."""

import pytest

from tests.check.helpers import check_script, compared_the_model, faults_of

TRAINING = """
import timm, torchvision
network = ({model}).cuda()
optimizer = torch.optim.AdamW(network.parameters(), 1e-4)
x, labels = torch.randn({shape}, device="cuda"), torch.arange(4, device="cuda")
for _ in range(2):
    with torch.autocast("cuda", torch.{dtype}):
        loss = F.cross_entropy(network(x).flatten(1), labels)
    step(loss)
with torch.no_grad(), torch.autocast("cuda", torch.{dtype}):
    network.eval()(x).argmax(1).tolist()
"""
IMAGES, SEQUENCES = "4, 3, 32, 32", "4, 6, 16"
MODELS = {
    "resnet": ("timm.create_model('test_resnet', num_classes=4)", IMAGES),
    "efficientnet": ("timm.create_model('test_efficientnet', drop_path_rate=0.1)", IMAGES),
    "convnext": ("timm.create_model('test_convnext', num_classes=4)", IMAGES),
    "vit": ("timm.create_model('test_vit', img_size=32, depth=2, attn_drop_rate=0.1)", IMAGES),
    "nfnet": ("timm.create_model('test_nfnet', num_classes=4)", IMAGES),
    "swin": ("torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4])", IMAGES),
    "shufflenet": ("torchvision.models.ShuffleNetV2([1] * 3, [8, 16, 32, 64, 64])", IMAGES),
    "transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)",
        SEQUENCES,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_healthy(name, dtype):
    model, shape = MODELS[name]
    report = faults_of(TRAINING.format(model=model, shape=shape, dtype=dtype), check_script)
    assert compared_the_model(report)
