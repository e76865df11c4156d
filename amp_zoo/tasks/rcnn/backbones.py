"""Make a feature pyramid of any backbone: one of timm's, or the user's `task.network`.

Of timm's downloads only ResNets have been run. Other kinds are tested on small models from files.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from amp_zoo.errors import UserError, first_line
from amp_zoo.networks import imagenet
from amp_zoo.networks.timm_models import TIMM_PREFIX, any_size_options, require_timm_model
from amp_zoo.tasks.own_parts.building import dummy_images, trial_run
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.own_parts.network import NETWORK_KEY, build_network, size_multiple_of, trial_size
from amp_zoo.tasks.rcnn import dynamic

log = logging.getLogger(__name__)

STRIDES = (4, 8, 16, 32)  # of the levels that RoIs are pooled from. The RPN has a fifth, at 64.
_LEVEL_NAMES = ("0", "1", "2", "3")  # torchvision's
_TIMM_KEY = "task.model.backbone"
_CONTRACT = (
    "a backbone maps normalised images (N, 3, H, W) to a feature map (N, C, h, w), or to a list or "
    "dict of them, finest first. H and W are any multiples of {}."
)


class Pyramid(nn.Module):
    """Maps normalised images to torchvision's five levels, from whichever maps `body` returns.

    If those are such a pyramid already, they pass through. Else each level takes the map of the
    nearest stride, resized if need be, and an FPN of `channels` follows.

    Args:
        body: The backbone.
        channels: Of the FPN, if one is added.
        key: The config key that chose `body`, for messages.
        multiple: What the sides of its input must be multiples of.
        fixed_size: The only size of input that it takes, if it has one.

    Attributes:
        padding: What the sides of this module's input must be multiples of.
        out_channels: Those of each level.
    """

    def __init__(
        self,
        body: nn.Module,
        channels: int,
        key: str,
        multiple: int,
        fixed_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.body, self._fixed_size = body, fixed_size
        # For patches of 14 px, images shrink by 14/16. A map's stride in the image is then 16.
        self._multiple, self._power_of_two = multiple, 2 ** math.ceil(math.log2(multiple))
        self.padding = max(STRIDES[-1], self._power_of_two)
        size = trial_size(self.padding)
        maps = self._try_body(size, key)
        strides = [size[1] / x.shape[3] for x in maps]
        found = ", ".join(f"{x:.3g}" for x in strides)

        self.fpn: nn.Module | None = None
        self.coarsest = dynamic.CoarsestLevel()
        if _is_pyramid(maps, size, getattr(body, "out_channels", None)):
            self.out_channels = maps[0].shape[1]
            log.info("Backbone: its maps, at strides %s, are used as the pyramid.", found)
            return
        self.out_channels = channels
        self._chosen = [_nearest(strides, stride) for stride in STRIDES]
        chosen = [maps[index] for index in self._chosen]
        self._resizes = [not _has_stride(x, size, s) for x, s in zip(chosen, STRIDES, strict=True)]
        # Without BatchNorm, as in a ViT or ConvNeXt, the maps of deep layers can be very large.
        has_batch_norm = any(map(_is_batch_norm, body.modules()))
        widths = [x.shape[1] for x in chosen]
        self.norms = nn.ModuleList(
            nn.Identity() if has_batch_norm else LayerNorm2d(width) for width in widths
        )
        self.fpn = FeaturePyramidNetwork(widths, channels)
        log.info("Backbone: maps at strides %s, with an FPN of %d channels.", found, channels)

    def _try_body(self, size: Sequence[int], key: str) -> list[Tensor]:
        """Check the contract, and return the maps (N, C, h, w) for images of `size`."""
        images = self._fitted(dummy_images(2, 3, *size))
        contract = _CONTRACT.format(self.padding * self._multiple // self._power_of_two)
        if key == NETWORK_KEY:
            contract += " Its attribute size_multiple can change that."
        output = trial_run(self.body, [images], key, contract, _are_maps)
        first = _as_list(output)[0]
        self._is_channels_last = getattr(self.body, "output_fmt", None) == "NHWC" or (
            _has_aspect(first.shape[1:3], images) and not _has_aspect(first.shape[2:], images)
        )
        return self._channels_first(output)

    def _fitted(self, images: Tensor) -> Tensor:
        """Resize padded images to a size that the body takes."""
        if not self._fixed_size and self._multiple == self._power_of_two:
            return images
        size = [side // self._power_of_two * self._multiple for side in images.shape[2:]]
        return F.interpolate(images, self._fixed_size or size, mode="bilinear")

    def _channels_first(self, output: Any) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self._is_channels_last else x for x in _as_list(output)]

    def dynamic_forward(self, images: Tensor) -> dict[str, Tensor]:
        """Do the work of `forward`. This is what `trainer.compile` compiles."""
        levels = self._channels_first(self.body(self._fitted(images)))
        if self.fpn is not None:
            inputs = OrderedDict()
            for level, stride in enumerate(STRIDES):
                values = self.norms[level](levels[self._chosen[level]])
                if self._resizes[level] or self._fixed_size:
                    size = [side // stride for side in images.shape[2:]]
                    values = F.interpolate(values, size, mode="bilinear")
                inputs[_LEVEL_NAMES[level]] = values
            levels = list(self.fpn(inputs).values())
        if len(levels) == len(STRIDES):
            levels, _ = self.coarsest(levels, [], [])
        return OrderedDict(zip((*_LEVEL_NAMES, "pool"), levels, strict=True))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.dynamic_forward(dynamic.of_any_size(self, images))


def own_backbone(section: Section, channels: int) -> Pyramid:
    """Build the user's backbone, with a pyramid."""
    body = build_network(section)
    return Pyramid(body, channels, NETWORK_KEY, size_multiple_of(body))


def timm_backbone(name: str, channels: int) -> Pyramid:
    """Build one of timm's models with random weights, and with a pyramid."""
    require_timm_model(name, _TIMM_KEY)
    try:
        options = any_size_options(name)
        body: Any = timm.create_model(name.removeprefix(TIMM_PREFIX), features_only=True, **options)
    except Exception as error:  # each model says in its own way that it cannot
        raise UserError(
            f"{_TIMM_KEY}={name}: timm gives no feature maps of it ({first_line(error)})."
        ) from error
    body.to(memory_format=torch.channels_last)
    strides = set(body.feature_info.reduction())
    multiple = max(strides) if len(strides) == 1 else STRIDES[-1]  # a ViT's is its patch size
    try:
        return Pyramid(body, channels, _TIMM_KEY, multiple)
    except UserError:
        size = body.pretrained_cfg["input_size"][1:]
        pyramid = Pyramid(body, channels, _TIMM_KEY, STRIDES[-1], size)
    log.warning("%s does not take every size, so it sees each image at %d×%d.", name, *size)
    return pyramid


def normalisation_of(body: nn.Module) -> tuple[Sequence[float], Sequence[float]]:
    """Return the mean and standard deviation of a timm model's training, or else ImageNet's."""
    published = getattr(body, "pretrained_cfg", None) or {}
    return published.get("mean", imagenet.MEAN), published.get("std", imagenet.STD)


def freeze_lower_timm_stages(body: Any, trainable_stages: int) -> None:
    """Freeze the BatchNorms, and all but the top stages. A stage is all layers of one stride."""
    info = body.feature_info
    last_of_stride = dict(zip(info.reduction(), info.module_name(), strict=True))
    frozen = list(last_of_stride.values())[: max(0, len(last_of_stride) - trainable_stages)]
    modules = list(body.named_modules())
    # timm registers layers in the order in which they run, and may rename `stages.0` to `stages_0`.
    names = [name.removeprefix("model.").replace(".", "_") + "_" for name, _ in modules]
    last = frozen[-1].replace(".", "_") + "_" if frozen else None
    count = max(
        (n + 1 for n, name in enumerate(names) if last and name.startswith(last)), default=0
    )
    for number, (_, module) in enumerate(modules):
        if number < count or not trainable_stages or _is_batch_norm(module):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


def _as_list(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else [output]


def _are_maps(output: Any) -> bool:
    maps = _as_list(output)
    return bool(maps) and all(
        isinstance(x, Tensor) and x.is_floating_point() and x.ndim == 4 and len(x) == 2
        for x in maps
    )


def _has_aspect(size: Sequence[int], images: Tensor) -> bool:
    return size[0] * images.shape[3] == size[1] * images.shape[2]


def _has_stride(values: Tensor, size: Sequence[int], stride: int) -> bool:
    return list(values.shape[2:]) == [side // stride for side in size]


def _is_pyramid(maps: Sequence[Tensor], size: Sequence[int], out_channels: object) -> bool:
    """Return whether the maps are four or five levels, as of torchvision's backbones with FPN."""
    return (
        len(maps) in (4, 5)
        and all(x.shape[1] == out_channels for x in maps)
        and all(_has_stride(x, size, stride) for x, stride in zip(maps, STRIDES, strict=False))
    )


def _nearest(strides: Sequence[float], wanted: int) -> int:
    """Return the index of the stride that is nearest by ratio. Of equal ones, the deepest wins."""
    return min(reversed(range(len(strides))), key=lambda n: abs(math.log(strides[n] / wanted)))


def _is_batch_norm(module: nn.Module) -> bool:
    """torchvision's FrozenBatchNorm2d is no subclass of torch's, so this goes by the name."""
    return any("BatchNorm" in kind.__name__ for kind in type(module).__mro__)
