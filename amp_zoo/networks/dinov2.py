"""DINOv2 (Oquab et al., 2023) as a backbone: timm's vision transformer, with Meta's weights."""

import dataclasses
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from amp_zoo.networks.any_size import is_same_size, round_up
from amp_zoo.networks.weights import HUB, find_weights

PATCH = 14
_GRID = 37  # patches along each side of the position embedding
_HEAD_WIDTH = 64
_WIDTHS_AND_DEPTHS = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}
# From transformers' names to timm's, applied in this order.
_RENAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.cls_token": "cls_token",
    r"^layernorm": "norm",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


class Dinov2(VisionTransformer):
    """Maps normalised images (N, 3, H, W) to the features of their patches, (N, C, h, w).

    An image is first stretched to a multiple of the patch size, so the map covers it exactly.

    Args:
        size: `small`, `base` or `large`.
    """

    def __init__(self, size: str) -> None:
        width, depth = _WIDTHS_AND_DEPTHS[size]
        super().__init__(
            img_size=_GRID * PATCH,
            patch_size=PATCH,
            num_classes=0,
            embed_dim=width,
            depth=depth,
            num_heads=width // _HEAD_WIDTH,
            init_values=1.0,
        )
        self.size = size

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        size = [round_up(side, PATCH) for side in images.shape[-2:]]
        if not is_same_size(images.shape[-2:], size):
            images = F.interpolate(images, size, mode="bilinear")
        patches = self.patch_embed.proj(images)
        tokens = self.norm(self.blocks(self._with_positions(patches)))
        return tokens[:, 1:].transpose(1, 2).unflatten(2, patches.shape[-2:])

    def _with_positions(self, patches: Tensor) -> Tensor:
        """Return the class token and the patches, (N, 1 + h·w, C), with their positions added.

        timm would resize the position embedding with antialiasing, which DINOv2 does not.
        """
        assert self.pos_embed is not None and self.cls_token is not None
        positions = self.pos_embed[:, 1:].transpose(1, 2).unflatten(2, (_GRID, _GRID))
        patches = patches + F.interpolate(positions, patches.shape[-2:], mode="bicubic")
        first = (self.cls_token + self.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        return torch.cat([first, patches.flatten(2).transpose(1, 2)], dim=1)

    def load_weights(self, setting: str, key: str) -> str:
        """Load what the config key `key` asks for, and return its source.

        A file may have transformers' keys, or timm's.
        """
        weights = find_weights(setting, key, f"{HUB}facebook/dinov2-{self.size}")
        if weights.tensors is not None:
            weights = dataclasses.replace(weights, tensors=_with_timm_keys(weights.tensors))
        weights.load_into(self, key)
        return weights.source


def _with_timm_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename transformers' keys, and join each block's query, key and value layers into one."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[name.replace("query", "qkv")] = torch.cat([renamed[part] for part in parts])
    return renamed
