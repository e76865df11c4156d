"""An image-to-image network from segmentation-models-pytorch."""

from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp_zoo.errors import UserError, nearest
from amp_zoo.networks.any_size import round_up
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.weights import HUB, find_weights
from amp_zoo.settings import WEIGHTS_WORDS
from amp_zoo.tasks.perceptual.config import ModelConfig

_STRIDE = 32
_TIMM_PREFIX = "tu-"
_WITH_DECODER_WIDTHS = ("unet", "unetplusplus", "manet")
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


class Restorer(nn.Module):
    """Maps images (N, 3, H, W) in [0, 1], of any size, to images of the same size and range.

    The input is normalised inside. The output comes from a sigmoid, and is never de-normalised.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        _require_known_encoder(config.encoder)
        self.normalise = Normalise()
        self.net = self._build(encoder_weights=None).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padding = [0, round_up(width, _STRIDE) - width, 0, round_up(height, _STRIDE) - height]
        padded = F.pad(self.normalise(images), padding, "replicate")
        return self.net(padded)[..., :height, :width]

    def load_pretrained(self) -> str:
        """Load the encoder's weights, and return where they came from."""
        name, key, encoder = self.config.encoder, "task.model.weights", self.net.encoder
        weights = find_weights(self.config.weights, key, *_published_sources(name))
        if not name.startswith(_TIMM_PREFIX):
            weights.load_into(encoder, key)
        elif weights.tensors is not None and self.config.weights in WEIGHTS_WORDS:
            # Only timm knows how it renames keys for feature extraction. The file is cached now.
            encoder.load_state_dict(self._build(encoder_weights=True).encoder.state_dict())
        else:
            weights.load_into(encoder.model, key)
        return weights.source

    def _build(self, encoder_weights: bool | None) -> Any:
        config, widths = self.config, {}
        if config.architecture in _WITH_DECODER_WIDTHS:
            widths = {"decoder_channels": config.decoder, "encoder_depth": len(config.decoder)}
        return smp.create_model(
            config.architecture,
            config.encoder,
            encoder_weights=encoder_weights,
            classes=3,
            activation="sigmoid",
            **widths,
        )


def build_model(config: ModelConfig) -> Restorer:
    """Return the network that `config` describes, with random weights."""
    return Restorer(config)


def _require_known_encoder(name: str) -> None:
    if name.startswith(_TIMM_PREFIX):
        known = [_TIMM_PREFIX + model for model in timm.list_models()]
    else:
        known = smp.encoders.get_encoder_names()
    if name.split(".")[0] not in known:
        raise UserError(f"task.model.encoder={name} is not an encoder.{nearest(name, known)}")


def _published_sources(name: str) -> list[str]:
    """Return where an encoder's ImageNet weights can be downloaded, if anywhere."""
    if name in _RESNETS:
        return [timm_source(name)]
    if not name.startswith(_TIMM_PREFIX):
        settings = smp.encoders.encoders[name]["pretrained_settings"]
        return [HUB + settings["imagenet"]["repo_id"]] if "imagenet" in settings else []
    try:
        published = timm.models.get_pretrained_cfg(name.removeprefix(_TIMM_PREFIX))
    except RuntimeError as error:  # an unknown tag
        raise UserError(f"task.model.encoder={name}: {error}") from error
    return [HUB + published.hf_hub_id] if published and published.hf_hub_id else []
