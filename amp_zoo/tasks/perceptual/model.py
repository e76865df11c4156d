"""An image-to-image network from segmentation-models-pytorch."""

from collections.abc import Sequence
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError, first_line, nearest
from amp_zoo.networks import timm_models
from amp_zoo.networks.any_size import pad_to_multiple
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.timm_models import TIMM_PREFIX
from amp_zoo.networks.weights import HUB, find_weights
from amp_zoo.settings import WEIGHTS_WORDS
from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.perceptual.config import ModelConfig, PerceptualConfig
from amp_zoo.tasks.perceptual.own_parts import OwnRestorer, is_like

BUILT_IN_FP32_SET = ("model.net.segmentation_head",)  # the patterns that name layers of `Restorer`

_STRIDE = 32
_SMALLEST_SIDES = {"pan": 128}  # it halves its map of stride 16 three more times
_WITH_DECODER_WIDTHS = ("unet", "unetplusplus", "manet")
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


class Restorer(nn.Module):
    """Maps images (N, 3, H, W) in [0, 1], of any size, to images of the same size and range.

    The input is normalised inside. The output comes from a sigmoid, and is never de-normalised.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self._smallest_side = _SMALLEST_SIDES.get(config.architecture, 1)
        _require_known_encoder(config.encoder)
        self.normalise = Normalise()
        self.net = self._build(encoder_weights=None).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = pad_to_multiple(self.normalise(images), _STRIDE, self._smallest_side)
        return self.net(padded)[..., :height, :width]

    def check(self, size: Sequence[int]) -> None:
        """Refuse an encoder that the architecture is built with, but cannot run."""
        images = pad_to_multiple(dummy_images(2, 3, *size), _STRIDE, self._smallest_side)
        key = f"task.model.encoder={self.config.encoder}"
        contract = f"{self.config.architecture} must keep the image's size with it."
        trial_run(self.net, [images], key, contract, lambda x: is_like(x, images))

    def load_pretrained(self) -> str:
        """Load the encoder's weights, and return where they came from."""
        name, key, encoder = self.config.encoder, "task.model.weights", self.net.encoder
        weights = find_weights(self.config.weights, key, *_published_sources(name))
        if not name.startswith(TIMM_PREFIX):
            weights.load_into(encoder, key)
        elif weights.tensors is not None and self.config.weights in WEIGHTS_WORDS:
            # timm also converts published files of older layouts. The file is cached now.
            encoder.load_state_dict(self._build(encoder_weights=True).encoder.state_dict())
        else:
            timm_models.load_timm_weights(weights, encoder.model, key)
        return weights.source

    def _build(self, encoder_weights: bool | None) -> Any:
        config, options = self.config, {}
        if config.architecture in _WITH_DECODER_WIDTHS:
            options = {"decoder_channels": config.decoder, "encoder_depth": len(config.decoder)}
        if config.encoder.startswith(TIMM_PREFIX):
            options |= timm_models.any_size_options(config.encoder)
        try:
            return smp.create_model(
                config.architecture,
                config.encoder,
                encoder_weights=encoder_weights,
                classes=3,
                activation="sigmoid",
                **options,
            )
        except Exception as error:  # each encoder says in its own way that it cannot
            raise UserError(
                f"task.model.architecture={config.architecture} cannot take "
                f"task.model.encoder={config.encoder}: {first_line(error)}."
            ) from error


def build_model(config: PerceptualConfig) -> Restorer | OwnRestorer:
    """Return the user's network, or else that of `task.model`, with random weights."""
    if config.own_network:
        return OwnRestorer(config.own_network, config.model.weights)
    model = Restorer(config.model)
    if config.model.encoder not in _RESNETS:  # those run in every architecture that takes them
        model.check(config.data.crop)
    return model


def _require_known_encoder(name: str) -> None:
    known = smp.encoders.get_encoder_names()
    if name.startswith(TIMM_PREFIX):
        timm_models.require_timm_model(name, "task.model.encoder")
    elif name not in known:
        raise UserError(f"task.model.encoder={name} is not an encoder.{nearest(name, known)}")


def _published_sources(name: str) -> list[str]:
    """Return where an encoder's ImageNet weights can be downloaded, if anywhere."""
    if name in _RESNETS:
        return [timm_source(name)]
    if name.startswith(TIMM_PREFIX):
        return timm_models.published_sources(name)
    settings = smp.encoders.encoders[name]["pretrained_settings"]
    return [HUB + settings["imagenet"]["repo_id"]] if "imagenet" in settings else []
