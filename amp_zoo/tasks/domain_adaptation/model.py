"""The built-in segmentation networks, and the warm-up's discriminator."""

import itertools
from typing import Self

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter

from amp_zoo.networks.dinov2 import Dinov2
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.weights import find_weights
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig, ModelConfig
from amp_zoo.tasks.domain_adaptation.heads import AtrousHead, PatchHead, PyramidHead
from amp_zoo.tasks.domain_adaptation.own_parts import OwnSegmenter
from amp_zoo.tasks.domain_adaptation.segmentation import Segmentation, SegmentationNetwork
from amp_zoo.tasks.domain_adaptation.smp_network import SmpSegmenter

_DINOV2 = "dinov2_"


class Segmenter(SegmentationNetwork):
    """Computes features and class logits with a ResNet.

    Both are at ¼ resolution for `resnet18`, and at ⅛ for `resnet101`, which has the paper's head on
    torchvision's dilated ResNet. `deeplabv2` is that network as ProDA's reference code builds it.
    """

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__()
        is_light = name == "resnet18"
        self.resnet_name = "resnet18" if is_light else "resnet101"
        # Zeroed residuals keep a deep network's random start within fp16's range.
        resnet = torchvision.models.get_model(
            self.resnet_name,
            zero_init_residual=True,
            replace_stride_with_dilation=[False, not is_light, not is_light],
        )
        self.normalise: nn.Module = Normalise()
        self.backbone = IntermediateLayerGetter(resnet, {f"layer{n}": str(n) for n in range(1, 5)})
        # The paper's restarted student has one more BatchNorm, which the other networks skip.
        self.extra_norm, self.uses_extra_norm = nn.BatchNorm2d(resnet.inplanes), False
        self.head = PyramidHead([64, 128, 256, 512]) if is_light else AtrousHead(resnet.inplanes)
        self.width = self.head.width
        self.classifier = nn.Conv2d(self.width, class_count, 1, bias=False)
        if name == "deeplabv2":
            self._follow_the_reference()
        self.to(memory_format=torch.channels_last)

    def _follow_the_reference(self) -> None:
        """Change what the reference does otherwise. No tensor changes its name or its shape."""
        assert isinstance(self.head, AtrousHead)
        self.normalise = nn.Identity()
        self.backbone.maxpool.ceil_mode = True
        strided = self.backbone.layer2[0]
        strided.conv1.stride, strided.conv2.stride = (2, 2), (1, 1)
        for stage, rate in ((self.backbone.layer3, 2), (self.backbone.layer4, 4)):
            stage[0].conv2.dilation = stage[0].conv2.padding = (rate, rate)
        last = self.head.get_submodule("mix.1")
        for layer in (*self.head.branches.modules(), last, self.classifier):
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(last.get_parameter("bias"))

    def forward(self, images: Tensor) -> Segmentation:
        stages = list(self.backbone(self.normalise(images)).values())
        if self.uses_extra_norm:
            stages[-1] = self.extra_norm(stages[-1])
        features = self.head(stages)
        return Segmentation(features, self.classifier(features))

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        published = timm_source(self.resnet_name, config.weights_tag)
        weights = find_weights(getattr(config, key), f"task.model.{key}", published)
        weights.load_into(self.backbone, f"task.model.{key}")
        return weights.source

    def restart_from(self, fresh: Self) -> None:
        super().restart_from(fresh)
        self.uses_extra_norm = True

    def get_extra_state(self) -> bool:
        """Save in the `state_dict` whether `extra_norm` is in use, since it changes the outputs."""
        return self.uses_extra_norm

    def set_extra_state(self, state: bool) -> None:
        self.uses_extra_norm = state


class Dinov2Segmenter(SegmentationNetwork):
    """Computes features and class logits from DINOv2's patch features, at ⅐ resolution."""

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.backbone = Dinov2(name.removeprefix(_DINOV2))
        self.head = PatchHead(self.backbone.embed_dim)
        self.width = self.head.width
        self.classifier = nn.Conv2d(self.width, class_count, 1, bias=False)

    def forward(self, images: Tensor) -> Segmentation:
        features = self.head(self.backbone(self.normalise(images)))
        return Segmentation(features, self.classifier(features))

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        return self.backbone.load_weights(getattr(config, key), f"task.model.{key}")


def build_model(config: AdaptationConfig, class_count: int) -> SegmentationNetwork:
    """Build the segmentation network, without its pretrained weights."""
    if config.network:
        return OwnSegmenter(config.network, class_count, config.data)
    if config.model.name == "smp":
        return SmpSegmenter(config.model, class_count, config.data)
    if config.model.name.startswith(_DINOV2):
        return Dinov2Segmenter(config.model.name, class_count)
    return Segmenter(config.model.name, class_count)


def build_discriminator(config: ModelConfig, class_count: int) -> nn.Sequential:
    """Build a network that scores patches of class probabilities: 0 is source, 1 is target."""
    widths = [config.discriminator_width * 2**n for n in range(4)]
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise([class_count, *widths])):
        is_leaky = config.discriminator == "light" or index == 3
        layers.append(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1))
        layers.append(nn.LeakyReLU(0.2) if is_leaky else nn.ReLU())
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 1))
