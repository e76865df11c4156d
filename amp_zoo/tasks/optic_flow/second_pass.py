"""Self-supervision: the first pass's flow teaches a second pass, on a harder view of the frames.

`transform` is ARFlow's view (Liu et al., 2020): the frames are zoomed, rotated and recoloured.
`crop` is UFlow's (Jonschkowski et al., 2020): their margin is cut off, so that pixels whose match
the first pass saw now leave the frame. Either way the network learns flow where the photometric
loss can teach it none.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amp_zoo.tasks.optic_flow import geometry
from amp_zoo.tasks.optic_flow.config import SecondPassConfig
from amp_zoo.tasks.optic_flow.losses import charbonnier
from amp_zoo.tasks.optic_flow.networks.base import split_pairs

Network = Callable[[Tensor, bool], Sequence[Tensor]]


class View(NamedTuple):
    """The second pass's frames (B, T, 3, H, W), and what is known of their flow."""

    frames: Tensor
    target: Tensor  # (N, 2, H, W): the first pass's flow, moved into this view
    is_known: Tensor  # (N, 1, H, W): 1 where the first pass was forward-backward consistent


class SecondPass(nn.Module):
    """Computes the second pass's unweighted loss. Its two children belong in the fp32 set."""

    def __init__(self, config: SecondPassConfig) -> None:
        super().__init__()
        self.is_crop = config.method == "crop"
        self.view = SecondView(config)
        self.distance = CropDistance() if self.is_crop else TransformDistance()

    def forward(self, network: Network, frames: Tensor, flow: Tensor) -> Tensor:
        """Take the first pass's frames and its finest flow, in both directions."""
        view = self.view(frames, flow.detach())
        prediction = network(view.frames, self.is_crop)[0]
        count = len(prediction)  # ARFlow's second pass runs in one direction only
        return self.distance(prediction, view.target[:count], view.is_known[:count])


class SecondView(nn.Module):
    """Moves frames and their flow into another view.

    The target is a difference of pixel coordinates. In half, those lose their fractions.
    """

    def __init__(self, config: SecondPassConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, frames: Tensor, flow: Tensor) -> View:
        flow = geometry.resize_flow(flow, frames.shape[-2:])
        if self.config.method == "crop":
            return move_into_view(frames, flow, self._crop_maps(frames))
        view = move_into_view(frames, flow, self._random_maps(frames))
        return view._replace(frames=_recolour(view.frames, self.config.colour_jitter))

    def _crop_maps(self, frames: Tensor) -> Tensor:
        height, width = frames.shape[-2:]
        maps = frames.new_zeros(*frames.shape[:2], 2, 3)
        maps[..., 0, 0].fill_(1 - 2 * self.config.margin / width)
        maps[..., 1, 1].fill_(1 - 2 * self.config.margin / height)
        return maps

    def _random_maps(self, frames: Tensor) -> Tensor:
        """Return a random map for each sample, which differs a little between its frames."""
        config, (batch_size, count, _, height, width) = self.config, frames.shape
        zoom, angle, shift_x, shift_y, mirror = _uniform(frames, 5, batch_size, 1)
        own = config.between_frames * _uniform(frames, 4, batch_size, count)
        scale = 1 / (1 + (config.zoom - 1) * zoom.abs())
        shift_x = (shift_x * (1 - scale) + own[0]) * width / 2
        shift_y = (shift_y * (1 - scale) + own[1]) * height / 2
        scale, angle = scale * (1 + own[2]), config.rotation * angle + own[3]
        cos, sin, flip = scale * angle.cos(), scale * angle.sin(), 1 - 2 * (mirror < 0).to(scale)
        rows = [flip * cos, -sin, shift_x, flip * sin, cos, shift_y]
        return torch.stack(rows, dim=-1).unflatten(-1, (2, 3))


def move_into_view(frames: Tensor, flow: Tensor, maps: Tensor) -> View:
    """Resample frames (B, T, 3, H, W), and their flow in both directions, through affine maps.

    Each frame's map (B, T, 2, 3) takes a pixel of the view to the frame, both from the centre.
    """
    height, width = frames.shape[-2:]
    x, y = geometry.destinations(flow.new_zeros(1, 2, height, width))
    pixels = torch.stack([x - (width - 1) / 2, y - (height - 1) / 2], dim=1)
    moved_frames = geometry.warp(frames.flatten(0, 1), _apply(maps.flatten(0, 1), pixels) - pixels)

    first_maps, second_maps = split_pairs(maps, both_ways=True)
    starts = _apply(first_maps, pixels)
    is_consistent = _is_consistent(flow)
    moved = geometry.warp(torch.cat([flow, is_consistent], dim=1), starts - pixels)
    ends = _apply_inverse(second_maps, starts + moved[:, :2])
    is_known = moved[:, 2:] * geometry.lands_in_frame(starts - pixels)
    return View(moved_frames.view(frames.shape), ends - pixels, is_known)


class TransformDistance(nn.Module):
    """Computes ARFlow's term: the mean absolute error over the known pixels."""

    def forward(self, prediction: Tensor, target: Tensor, is_known: Tensor) -> Tensor:
        prediction = geometry.resize_flow(prediction, target.shape[-2:])
        return ((prediction - target).abs() * is_known).mean() / (is_known.mean() + 1e-7)


class CropDistance(nn.Module):
    """Computes UFlow's term: the error where the first pass is consistent and the second is not."""

    def forward(self, prediction: Tensor, target: Tensor, is_known: Tensor) -> Tensor:
        prediction = geometry.resize_flow(prediction, target.shape[-2:])
        is_taught = is_known * (1 - _is_consistent(prediction.detach()))
        return (is_taught * charbonnier(prediction - target, 1e-3, 0.5)).mean()


def _is_consistent(flow: Tensor) -> Tensor:
    """Return where a flow stays in the frame, and the other half of the batch leads back."""
    reverse = flow.roll(len(flow) // 2, dims=0)
    return geometry.lands_in_frame(flow) * geometry.forward_backward_visibility(flow, reverse)


def _apply(maps: Tensor, points: Tensor) -> Tensor:
    """Apply affine maps (N, 2, 3) to points (N, 2, H, W). TF32 would round a matmul."""
    per_x, per_y, offset = maps[..., None, None].unbind(2)
    return per_x * points[:, :1] + per_y * points[:, 1:] + offset


def _apply_inverse(maps: Tensor, points: Tensor) -> Tensor:
    a, b, shift_x, c, d, shift_y = maps.flatten(1)[..., None, None].unbind(1)
    x, y = points[:, 0] - shift_x, points[:, 1] - shift_y
    return torch.stack([d * x - b * y, a * y - c * x], dim=1) / (a * d - b * c)[:, None]


def _recolour(frames: Tensor, strength: float) -> Tensor:
    """Change each sample's brightness, contrast and saturation by up to the fraction `strength`."""
    brightness, contrast, saturation = 1 + strength * _uniform(frames, 3, len(frames), 1, 1, 1, 1)
    grey = frames.mean(2, keepdim=True)
    frames = grey + saturation * (frames - grey)
    mean = frames.mean((1, 2, 3, 4), keepdim=True)
    return (brightness * (mean + contrast * (frames - mean))).clamp(0, 1)


def _uniform(like: Tensor, *shape: int) -> Tensor:
    """Return random numbers from −1 to 1, the same in every precision."""
    return (2 * torch.rand(shape, device=like.device) - 1).to(like.dtype)
