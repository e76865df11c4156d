"""A user's networks, loss terms and transforms, for the tests to name as `_target_`."""

import torch.nn.functional as F
from torch import nn


class Tiny(nn.Module):
    """Has no BatchNorm and no buffer. Its logits are twice as fine as its features."""

    keep_fp32 = ("classifier",)
    size_multiple = 8

    def __init__(self, num_classes, width=8, returns="pair"):
        super().__init__()
        self.encoder = nn.Conv2d(3, width, 7, stride=8, padding=3)
        self.classifier = nn.ConvTranspose2d(width, num_classes, 2, stride=2)
        self.returns = returns

    def forward(self, images):
        assert images.shape[-2] % 8 == images.shape[-1] % 8 == 0
        features = self.encoder(images).relu()
        logits = self.classifier(features)
        return {
            "pair": (logits, features),
            "dict": {"logits": logits, "features": features},
            "swapped": (features, logits),
            "logits": logits,
        }[self.returns]


class Pooled(nn.Module):
    """Normalises a pooled feature, which a batch of one image cannot. It has no `encoder`."""

    def __init__(self, num_classes):
        super().__init__()
        self.layer, self.norm = nn.Conv2d(3, num_classes, 4, stride=4), nn.BatchNorm1d(num_classes)

    def forward(self, images):
        features = self.layer(images)
        return features + self.norm(features.mean((2, 3)))[..., None, None], features


def plain_cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=255)


def invert_in_place(image, labels, numbers):
    return image.bitwise_not_(), labels, numbers
