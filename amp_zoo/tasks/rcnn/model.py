"""Build torchvision's Mask R-CNN and Keypoint R-CNN, at the sizes that the config gives."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import keypoint_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops.poolers import LevelMapper, MultiScaleRoIAlign

from amp_zoo.networks import imagenet
from amp_zoo.tasks.rcnn import dynamic
from amp_zoo.tasks.rcnn.config import ModelConfig
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head

_STAGES_FROM_THE_TOP = ("layer4", "layer3", "layer2", "layer1", "conv1")
_BOX_POOL_SIDE = 7


class NormaliseAndPad(GeneralizedRCNNTransform):
    """Normalises images and pads them into a batch.

    Unlike torchvision's transform, it leaves resizing to the data code, which antialiases, and
    pasting masks to `results`.
    """

    def __init__(self) -> None:
        super().__init__(0, 0, list(imagenet.MEAN), list(imagenet.STD))
        self.normalise = imagenet.Normalise()

    def normalize(self, image: Tensor) -> Tensor:
        """Normalise without torchvision's host wait, which copies the mean at each call."""
        if not image.is_floating_point():
            raise TypeError(f"The model takes float images in [0, 1], not {image.dtype}.")
        return self.normalise(image)

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target

    def postprocess(self, result: Any, *sizes: Any) -> Any:
        return result


def build_model(config: ModelConfig, head: Head, classes: Classes) -> Any:
    """Build the model with random weights. At the reference's sizes it has torchvision's keys."""
    channels, widths, labels = config.fpn_channels, config.head_widths, len(classes.ids) + 1
    resnet = torchvision.models.get_model(config.backbone)
    backbone = dynamic.Backbone(
        resnet,
        return_layers={f"layer{level + 1}": str(level) for level in range(4)},
        in_channels_list=[resnet.inplanes // 2**level for level in (3, 2, 1, 0)],
        out_channels=channels,
        extra_blocks=dynamic.CoarsestLevel(),
    ).to(memory_format=torch.channels_last)
    shared = {
        "rpn_anchor_generator": AnchorGenerator(
            tuple((size,) for size in config.anchor_sizes), (config.anchor_ratios,) * 5
        ),
        "rpn_pre_nms_top_n_train": config.train_proposals.before_nms,
        "rpn_post_nms_top_n_train": config.train_proposals.after_nms,
        "rpn_pre_nms_top_n_test": config.test_proposals.before_nms,
        "rpn_post_nms_top_n_test": config.test_proposals.after_nms,
        "box_head": dynamic.BoxHead(channels * _BOX_POOL_SIDE**2, config.box_width),
        "box_predictor": dynamic.BoxPredictor(config.box_width, labels),
        "box_batch_size_per_image": config.regions_per_image,
        "box_detections_per_img": config.detections,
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
    model.transform = NormaliseAndPad()
    for pool in model.modules():
        if isinstance(pool, MultiScaleRoIAlign):
            # It would guess these once, from its first image, and wrongly for a banner.
            pool.scales, pool.map_levels = [1 / 4, 1 / 8, 1 / 16, 1 / 32], LevelMapper(2, 5)
    return model


def freeze_lower_stages(body: nn.Module, trainable_stages: int) -> None:
    """Freeze a pretrained ResNet's BatchNorms and lower stages, as the reference recipe does."""
    for name, module in body.named_modules():
        is_trained = name.startswith(_STAGES_FROM_THE_TOP[:trainable_stages])
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(is_trained and not isinstance(module, nn.BatchNorm2d))
