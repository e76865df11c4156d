"""The frozen network whose features are compared."""

import dataclasses
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models import vgg

from amp_zoo.errors import UserError, not_a_choice
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.weights import find_weights
from amp_zoo.tasks.perceptual.config import LossConfig

_VGG_LAYOUTS = {"vgg16": "D", "vgg19": "E"}
_USUAL_LAYERS = {
    "vgg16": ("relu1_2", "relu2_2", "relu3_3", "relu4_3"),
    "vgg19": ("relu1_2", "relu2_2", "relu3_4", "relu4_4"),
}
_USUAL_RESNET_LAYERS = ("relu", "layer1", "layer2", "layer3")


class FeatureNetwork(nn.Module):
    """Returns the features of RGB images in [0, 1], at the chosen layers of a frozen VGG or ResNet.

    The layers after the deepest chosen one are left out.
    """

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config = config
        children, child_of = _vgg(config.network) if self._is_vgg else _resnet(config.network)
        layers: Sequence[str] = config.layers or _USUAL_LAYERS.get(
            config.network, _USUAL_RESNET_LAYERS
        )
        for layer in layers:
            if layer not in child_of:
                raise UserError(not_a_choice("task.loss.layers", layer, list(child_of)))
        self.feature_layers = {child_of[layer] for layer in layers}
        depth = 1 + max(map(list(children).index, self.feature_layers))
        self.normalise = Normalise()
        self.layers = nn.Sequential(OrderedDict(list(children.items())[:depth]))
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    @property
    def _is_vgg(self) -> bool:
        return self.config.network in _VGG_LAYOUTS

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that the BatchNorm statistics never change."""
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = self.normalise(images), []
        if self.config.resize:
            x = F.interpolate(x, self.config.resize, mode="bilinear")
        for name, layer in self.layers.named_children():
            x = layer(x)
            if name in self.feature_layers:
                features.append(x)
        return features

    def load_pretrained(self) -> str:
        """Load the weights that `task.loss.weights` names, and return where they came from."""
        network, key = self.config.network, "task.loss.weights"
        source = timm_source(network, "tv_in1k") if self._is_vgg else timm_source(network)
        weights = find_weights(self.config.weights, key, source)
        if weights.tensors is not None:  # a whole VGG, timm's flattened one, or `features` alone
            unprefixed = {re.sub(r"^features[._]", "", k): v for k, v in weights.tensors.items()}
            weights = dataclasses.replace(weights, tensors=unprefixed)
        weights.load_into(self.layers, key)
        return weights.source


def _vgg(name: str) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return the layers under torchvision's numbers, and the number of each relu<block>_<n>."""
    children = dict(vgg.make_layers(vgg.cfgs[_VGG_LAYOUTS[name]]).named_children())
    child_of, block, depth = {}, 1, 0
    for number, layer in children.items():
        if isinstance(layer, nn.Conv2d):
            # Without pretrained weights, this keeps the features of all layers about as large.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        elif isinstance(layer, nn.ReLU):
            depth += 1
            child_of[f"relu{block}_{depth}"] = number
        else:
            block, depth = block + 1, 0
    return children, child_of


def _resnet(name: str) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return the layers by name, and the names of those whose features can be compared."""
    children = dict(torchvision.models.get_model(name).named_children())
    return children, {layer: layer for layer in (*_USUAL_RESNET_LAYERS, "layer4")}
