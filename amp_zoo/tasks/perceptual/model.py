"""An image-to-image network from segmentation-models-pytorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.networks import smp_models, timm_models
from amp_zoo.networks.any_size import pad_to_multiple
from amp_zoo.networks.timm_models import TIMM_PREFIX
from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.perceptual.config import ModelConfig, PerceptualConfig
from amp_zoo.tasks.perceptual.own_parts import OwnRestorer, is_like

BUILT_IN_FP32_SET = ("model.net.segmentation_head",)  # the patterns that name layers of `Restorer`

_SMALLEST_SIDES = {"pan": 128}  # it halves its map of stride 16 three more times
_WITH_DECODER_WIDTHS = ("unet", "unetplusplus", "manet")


class Restorer(nn.Module):
    """Maps images (N, 3, H, W) in [0, 1], of any size, to images of the same size and range.

    The input is normalised inside. The output comes from a sigmoid, and is never de-normalised.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self._smallest_side = _SMALLEST_SIDES.get(config.architecture, 1)
        self.normalise = smp_models.normalise_for(config.encoder)
        self.net = self._build(encoder_weights=None).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = pad_to_multiple(self.normalise(images), smp_models.STRIDE, self._smallest_side)
        return self.net(padded)[..., :height, :width]

    def check(self, size: Sequence[int]) -> None:
        """Refuse an encoder that the architecture is built with, but cannot run."""
        images = pad_to_multiple(dummy_images(2, 3, *size), smp_models.STRIDE, self._smallest_side)
        key = f"task.model.encoder={self.config.encoder}"
        contract = f"{self.config.architecture} must keep the image's size with it."
        trial_run(self.net, [images], key, contract, lambda x: is_like(x, images))

    def load_pretrained(self) -> str:
        """Load the encoder's weights, and return where they came from."""
        name, setting = self.config.encoder, self.config.weights
        return smp_models.load_encoder(
            self.net.encoder, name, setting, "task.model.weights", lambda: self._build(True)
        )

    def _build(self, encoder_weights: bool | None) -> Any:
        config = self.config
        options: dict[str, Any] = {}
        if config.architecture in _WITH_DECODER_WIDTHS:
            options = {"decoder_channels": config.decoder, "encoder_depth": len(config.decoder)}
        if config.encoder.startswith(TIMM_PREFIX):
            options |= timm_models.any_size_options(config.encoder)
        options |= {"classes": 3, "activation": "sigmoid"}
        return smp_models.create_model(
            config.architecture, config.encoder, encoder_weights, **options
        )


def build_model(config: PerceptualConfig) -> Restorer | OwnRestorer:
    """Return the user's network, or else that of `task.model`, with random weights."""
    if config.network:
        return OwnRestorer(config.network, config.model.weights)
    model = Restorer(config.model)
    if (
        config.model.encoder not in smp_models.RESNETS
    ):  # those run in every architecture that takes them
        model.check(config.data.crop)
    return model
