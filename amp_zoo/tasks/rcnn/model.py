"""Build torchvision's Mask R-CNN and Keypoint R-CNN, at the sizes that the config gives."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import keypoint_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops.poolers import LevelMapper, MultiScaleRoIAlign

from amp_zoo.networks import imagenet
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.rcnn import backbones, dynamic
from amp_zoo.tasks.rcnn.config import RESNETS, ModelConfig
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head
from amp_zoo.tasks.rcnn.sizes import Sizes

_STAGES_FROM_THE_TOP = ("layer4", "layer3", "layer2", "layer1", "conv1")
_BOX_POOL_SIDE = 7


class NormaliseAndPad(GeneralizedRCNNTransform):
    """Normalises images and pads them into a batch.

    Unlike torchvision's transform, it leaves resizing to the data code, which antialiases, and
    pasting masks to `results`.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float], multiple: int) -> None:
        super().__init__(0, 0, list(mean), list(std), size_divisible=multiple)
        self.normalise = imagenet.Normalise(mean, std)

    def normalize(self, image: Tensor) -> Tensor:
        """Normalise without torchvision's host wait, which copies the mean at each call."""
        if not image.is_floating_point():
            raise TypeError(f"The model takes float images in [0, 1], not {image.dtype}.")
        return self.normalise(image)

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target

    def postprocess(self, result: Any, *sizes: Any) -> Any:
        return result


def build_model(
    config: ModelConfig, head: Head, classes: Classes, network: Section | None = None
) -> Any:
    """Build the model with random weights. At the reference's sizes it has torchvision's keys.

    `network` is a user's backbone, in place of the one that `config` names.
    """
    backbone = _build_backbone(config, network)
    channels, widths, labels = backbone.out_channels, config.head_widths, len(classes.ids) + 1
    shared = {
        "rpn_anchor_generator": _anchor_generator(
            config.anchor_sizes or Sizes.anchor_sizes, config.anchor_ratios
        ),
        "rpn_pre_nms_top_n_train": config.train_proposals.before_nms,
        "rpn_post_nms_top_n_train": config.train_proposals.after_nms,
        "rpn_pre_nms_top_n_test": config.test_proposals.before_nms or Sizes.proposals_before_nms,
        "rpn_post_nms_top_n_test": config.test_proposals.after_nms or Sizes.proposals_after_nms,
        "box_head": dynamic.BoxHead(channels * _BOX_POOL_SIDE**2, config.box_width),
        "box_predictor": dynamic.BoxPredictor(config.box_width, labels),
        "box_batch_size_per_image": config.regions_per_image,
        "box_detections_per_img": config.detections or Sizes.detections,
        "box_score_thresh": config.min_score,
    }
    if head == "mask":
        model = mask_rcnn.MaskRCNN(
            backbone,
            mask_head=dynamic.MaskHead(channels, widths, dilation=1),
            mask_predictor=dynamic.MaskPredictor(widths[-1], widths[-1], labels),
            rpn_head=dynamic.RpnHead(channels, len(config.anchor_ratios)),
            **shared,
        )
    else:
        count = len(classes.keypoints)
        model = keypoint_rcnn.KeypointRCNN(
            backbone,
            keypoint_head=dynamic.KeypointHead(channels, widths),
            keypoint_predictor=dynamic.KeypointPredictor(widths[-1], count),
            rpn_head=dynamic.RpnHead(channels, len(config.anchor_ratios)),
            **shared,
        )
    multiple = getattr(backbone, "padding", backbones.STRIDES[-1])
    model.transform = NormaliseAndPad(*backbones.normalisation_of(backbone.body), multiple)
    for pool in model.modules():
        if isinstance(pool, MultiScaleRoIAlign):
            # It would guess these once, from its first image, and wrongly for a banner.
            pool.scales, pool.map_levels = [1 / 4, 1 / 8, 1 / 16, 1 / 32], LevelMapper(2, 5)
    return model


def set_sizes(model: Any, sizes: Sizes) -> None:
    """Give a built model its anchors and numbers of boxes. No weight's shape depends on them."""
    anchors = model.rpn.anchor_generator  # changed in place, as the fp32 set has hooks on it
    fitted = _anchor_generator(sizes.anchor_sizes, anchors.aspect_ratios[0])
    anchors.sizes, anchors.cell_anchors = fitted.sizes, fitted.cell_anchors
    model.rpn._pre_nms_top_n["testing"] = sizes.proposals_before_nms
    model.rpn._post_nms_top_n["testing"] = sizes.proposals_after_nms
    model.roi_heads.detections_per_img = sizes.detections


def _anchor_generator(sizes: Sequence[int], ratios: Sequence[float]) -> AnchorGenerator:
    return AnchorGenerator(tuple((size,) for size in sizes), (ratios,) * len(sizes))


def _build_backbone(config: ModelConfig, network: Section | None) -> Any:
    if network:
        return backbones.own_backbone(network, config.fpn_channels)
    if config.backbone not in RESNETS:
        return backbones.timm_backbone(config.backbone, config.fpn_channels)
    resnet = torchvision.models.get_model(config.backbone)
    return dynamic.Backbone(
        resnet,
        return_layers={f"layer{level + 1}": str(level) for level in range(4)},
        in_channels_list=[resnet.inplanes // 2**level for level in (3, 2, 1, 0)],
        out_channels=config.fpn_channels,
        extra_blocks=dynamic.CoarsestLevel(),
    ).to(memory_format=torch.channels_last)


def freeze_lower_stages(body: nn.Module, trainable_stages: int) -> None:
    """Freeze a pretrained backbone's BatchNorms and lower stages, as the reference recipe does."""
    if hasattr(body, "feature_info"):
        backbones.freeze_lower_timm_stages(body, trainable_stages)
        return
    for name, module in body.named_modules():
        is_trained = name.startswith(_STAGES_FROM_THE_TOP[:trainable_stages])
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(is_trained and not isinstance(module, nn.BatchNorm2d))
