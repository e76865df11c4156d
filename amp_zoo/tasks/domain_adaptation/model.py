"""The segmentation networks, and the warm-up's discriminator."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.ops import SqueezeExcitation

from amp_zoo.networks.any_size import is_same_size
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.weights import find_weights
from amp_zoo.tasks.domain_adaptation.config import ModelConfig


class Segmentation(NamedTuple):
    features: Tensor  # (N, C, h, w), the space of the prototypes
    logits: Tensor  # (N, K, h, w)


class PyramidHead(nn.Module):
    """Sums all four stages of the backbone at ¼ resolution. This is the light model's head."""

    width = 64

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, self.width, 1) for count in channels)
        self.mix = nn.Sequential(
            nn.ReLU(), nn.Conv2d(self.width, self.width, 3, padding=1), nn.GroupNorm(8, self.width)
        )

    def forward(self, stages: list[Tensor]) -> Tensor:
        x = self.laterals[-1](stages[-1])
        for index in reversed(range(len(stages) - 1)):
            x = self.laterals[index](stages[index]) + resize_map(x, stages[index].shape[-2:])
        return self.mix(x)


class AtrousHead(nn.Module):
    """Applies the paper's atrous spatial pyramid: five branches, weighted by squeeze-excitation."""

    width = 256

    def __init__(self, channels: int) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(channels, self.width, 1)] + [
            nn.Conv2d(channels, self.width, 3, padding=rate, dilation=rate)
            for rate in (6, 12, 18, 24)
        ]
        self.branches = nn.ModuleList(
            nn.Sequential(x, nn.GroupNorm(32, self.width), nn.ReLU()) for x in convolutions
        )
        joined = len(convolutions) * self.width
        self.mix = nn.Sequential(
            SqueezeExcitation(joined, joined // 16),
            nn.Conv2d(joined, self.width, 3, padding=1),
            nn.GroupNorm(32, self.width),
            nn.Dropout2d(0.1),
        )

    def forward(self, stages: list[Tensor]) -> Tensor:
        return self.mix(torch.cat([branch(stages[-1]) for branch in self.branches], dim=1))


class Segmenter(nn.Module):
    """Computes features and class logits from RGB images (N, 3, H, W) in [0, 1].

    Both are at ¼ resolution for `resnet18`, and at ⅛ for `resnet101`.
    """

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__()
        is_light = name == "resnet18"
        # Zeroed residuals keep a deep network's random start within fp16's range.
        resnet = torchvision.models.get_model(
            name,
            zero_init_residual=True,
            replace_stride_with_dilation=[False, not is_light, not is_light],
        )
        self.normalise = Normalise()
        self.backbone = IntermediateLayerGetter(resnet, {f"layer{n}": str(n) for n in range(1, 5)})
        # The paper's restarted student has one more BatchNorm, which the other networks skip.
        self.extra_norm, self.uses_extra_norm = nn.BatchNorm2d(resnet.inplanes), False
        self.head = PyramidHead([64, 128, 256, 512]) if is_light else AtrousHead(resnet.inplanes)
        self.classifier = nn.Conv2d(self.head.width, class_count, 1, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Segmentation:
        stages = list(self.backbone(self.normalise(images)).values())
        if self.uses_extra_norm:
            stages[-1] = self.extra_norm(stages[-1])
        features = self.head(stages)
        return Segmentation(features, self.classifier(features))

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        """Load the backbone weights that `config`'s `key` names, and return their source."""
        published = timm_source(config.name, config.weights_tag)
        weights = find_weights(getattr(config, key), f"task.model.{key}", published)
        weights.load_into(self.backbone, f"task.model.{key}")
        return weights.source

    def get_extra_state(self) -> bool:
        """Save in the `state_dict` whether `extra_norm` is in use, since it changes the outputs."""
        return self.uses_extra_norm

    def set_extra_state(self, state: bool) -> None:
        self.uses_extra_norm = state


def build_model(config: ModelConfig, class_count: int) -> Segmenter:
    """Build the segmentation network, with random weights."""
    return Segmenter(config.name, class_count)


def build_discriminator(class_count: int, width: int) -> nn.Sequential:
    """Build a network that scores patches of class probabilities: 0 is source, 1 is target."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([class_count, *(width * 2**n for n in range(4))]):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 1))


def resize_map(values: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (N, C, h, w) bilinearly to `size`."""
    if is_same_size(values.shape[-2:], size):
        return values
    return F.interpolate(values, size, mode="bilinear")


def predicted_classes(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize one image's scores (1, K, h, w) to `size`, and return each pixel's best class."""
    return resize_map(scores, size).max(1).indices[0]
