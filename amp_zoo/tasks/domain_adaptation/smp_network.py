"""`task.model.name=smp`: any architecture of segmentation-models-pytorch, on any encoder."""

import functools

import torch
from torch import Tensor, nn

from amp_zoo.networks import smp_models
from amp_zoo.tasks.domain_adaptation.config import DataConfig, ModelConfig
from amp_zoo.tasks.domain_adaptation.own_parts import check_network
from amp_zoo.tasks.domain_adaptation.segmentation import (
    Segmentation,
    SegmentationNetwork,
    resize_map,
    stretch_to_multiple,
)


class SmpSegmenter(SegmentationNetwork):
    """Computes the decoder's output as the features, and the logits from them."""

    def __init__(self, config: ModelConfig, class_count: int, data: DataConfig) -> None:
        super().__init__()
        self._create = functools.partial(
            smp_models.create_model,
            str(config.architecture),
            str(config.encoder),
            classes=class_count,
        )
        self.normalise = smp_models.normalise_for(str(config.encoder))
        self.net = self._create()
        # Without its last layers, smp's network returns the decoder's output.
        self.classifier, self.net.segmentation_head = self.net.segmentation_head, nn.Identity()
        self.to(memory_format=torch.channels_last)
        # A vision transformer, such as DPT's encoder, may take only the size it was trained at.
        is_fixed = getattr(self.net.encoder, "is_fixed_input_size", False)
        self._fixed_size = self.net.encoder.input_size[1:] if is_fixed else None
        key = f"task.model.architecture={config.architecture}"
        self.width = check_network(self, key, class_count, data)

    def forward(self, images: Tensor) -> Segmentation:
        if self._fixed_size:
            images = resize_map(images, self._fixed_size)
        else:
            images = stretch_to_multiple(images, smp_models.STRIDE)
        features = self.net(self.normalise(images))
        return Segmentation(features, self.classifier(features))

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.net.encoder.parameters())

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        return smp_models.load_encoder(
            self.net.encoder,
            str(config.encoder),
            getattr(config, key),
            f"task.model.{key}",
            lambda: self._create(encoder_weights=True),
        )
