"""torchvision's networks, made to compile once for all image sizes and all numbers of RoIs.

torch compiles for the first sizes that it meets, unless they are marked as dynamic, and always
compiles a size of 0 or 1 separately. So each `forward` here prepares its input, uncompiled, and
calls torchvision's own as `dynamic_forward`, which is what `trainer.compile` compiles.

A CPU run can still compile again a few times. Inductor writes other code once a feature map passes
4096 pixels, and for a batch of one, torch chooses convolution kernels by the image's size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import backbone_utils, faster_rcnn, keypoint_rcnn, mask_rcnn, rpn
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from amp_zoo.precision.tensors import map_tensors
from amp_zoo.precision.torch_private import keeping_image_size_dynamic, mark_dynamic

_FEWEST_ROIS = 16  # on a CPU, torch takes other kernels for fewer, and would compile again
_COARSEST_STRIDE = 64  # of the feature pyramid


def _is_compiled(module: nn.Module) -> bool:
    """Return whether `trainer.compile` has put a compiled `dynamic_forward` on this module."""
    # Inside a graph that someone else compiles around it, sizes cannot be marked.
    return not torch.compiler.is_compiling() and "dynamic_forward" in vars(module)


def of_any_size(module: nn.Module, images: Tensor) -> Tensor:
    """Return a module's input, with its height and width marked as dynamic if it is compiled."""
    return mark_dynamic(images, 2, 3) if _is_compiled(module) else images


class Backbone(backbone_utils.BackboneWithFPN):
    dynamic_forward = backbone_utils.BackboneWithFPN.forward

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        # Thinner images would give a feature map with a side of 1.
        if _is_compiled(self) and min(images.shape[2:]) > _COARSEST_STRIDE:
            images = images.contiguous(memory_format=torch.channels_last)
            with keeping_image_size_dynamic():
                return self.dynamic_forward(mark_dynamic(images, 2, 3))
        return super().forward(images)


class CoarsestLevel(LastLevelMaxPool):
    """Takes every other pixel by slicing. torch 2.11 compiles a pooling anew for an odd side."""

    def forward(
        self, levels: list[Tensor], inputs: list[Tensor], names: list[str]
    ) -> tuple[list[Tensor], list[str]]:
        # Channels-last by hand: asked for that format, torch 2.11 would compile for the size.
        coarsest = levels[-1].permute(0, 2, 3, 1)[:, ::2, ::2].contiguous().permute(0, 3, 1, 2)
        return [*levels, coarsest], [*names, "pool"]


class RpnHead(rpn.RPNHead):
    dynamic_forward = rpn.RPNHead.forward

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if _is_compiled(self) and min(features[-1].shape[2:]) > 1:
            with keeping_image_size_dynamic():
                return self.dynamic_forward([mark_dynamic(level, 2, 3) for level in features])
        return super().forward(features)


class _PerRoi(nn.Module):
    """A network that treats each RoI alone, so that padding with empty ones changes nothing."""

    dynamic_forward: Callable[..., Any]

    def forward(self, rois: Tensor) -> Any:
        if not _is_compiled(self):
            return super().forward(rois)
        count = len(rois)
        if count >= _FEWEST_ROIS:
            return self.dynamic_forward(mark_dynamic(rois, 0))
        padded = torch.cat([rois, rois.new_zeros(_FEWEST_ROIS - count, *rois.shape[1:])])
        return map_tensors(lambda x: x[:count], self.dynamic_forward(mark_dynamic(padded, 0)))


class BoxHead(_PerRoi, faster_rcnn.TwoMLPHead):
    dynamic_forward = faster_rcnn.TwoMLPHead.forward


class BoxPredictor(_PerRoi, faster_rcnn.FastRCNNPredictor):
    dynamic_forward = faster_rcnn.FastRCNNPredictor.forward


class MaskHead(_PerRoi, mask_rcnn.MaskRCNNHeads):
    dynamic_forward = mask_rcnn.MaskRCNNHeads.forward


class MaskPredictor(_PerRoi, mask_rcnn.MaskRCNNPredictor):
    dynamic_forward = mask_rcnn.MaskRCNNPredictor.forward


class KeypointHead(_PerRoi, keypoint_rcnn.KeypointRCNNHeads):
    dynamic_forward = keypoint_rcnn.KeypointRCNNHeads.forward


class KeypointPredictor(_PerRoi, keypoint_rcnn.KeypointRCNNPredictor):
    dynamic_forward = keypoint_rcnn.KeypointRCNNPredictor.forward
